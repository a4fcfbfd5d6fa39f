"""A model's chat template, rendered as Transformers renders it: in Jinja's sandbox."""

import datetime
import functools
import json
import pathlib
from collections.abc import Sequence
from typing import Any, NoReturn

import corpus
import jinja2
import jinja2.ext
import jinja2.sandbox
from llama_config import ModelError
from tokenization import Tokenizer

Message = dict[str, Any]
FILE = "chat_template.jinja"


class ChatError(ValueError):
    """A record cannot be trained on. The message says why, and what to do."""


class Template:
    """Turns messages into text.

    Attributes:
      sources: The text of the "default" template, and of any for "tool_use".
    """

    def __init__(self, sources: dict[str, str], tokens: dict[str, str]):
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        # One time for all renderings, or those before and after midnight would not line up.
        now = datetime.datetime.now()
        environment.globals.update(raise_exception=_raise, strftime_now=lambda x: now.strftime(x))
        self.sources, self._tokens = sources, tokens
        self._compiled = {name: environment.from_string(text) for name, text in sources.items()}

    @classmethod
    def of(cls, tokenizer: Tokenizer, file: pathlib.Path | None = None) -> "Template | None":
        """The template in `file`, or else the model's own, if it has one."""
        if file or (tokenizer.folder / FILE).exists():
            file = file or tokenizer.folder / FILE
            found: Any = corpus.decoded(file)
        else:
            file = tokenizer.folder / "tokenizer_config.json"
            if not (found := tokenizer.settings.get("chat_template")):
                return None
        try:
            listed = [{"name": "default", "template": found}] if isinstance(found, str) else found
            sources = {x["name"]: x["template"] for x in listed}
            return cls({"default": sources["default"]} | sources, tokenizer.named)
        except (jinja2.TemplateSyntaxError, KeyError, TypeError) as error:
            raise ModelError(
                f"Cannot read the chat template in {file}: {error!r}. Correct it, or name another "
                "with --chat-template."
            ) from error

    def render(self, messages: Sequence[Message], prompting: bool, options: dict[str, Any]) -> str:
        """With `prompting`, the text ends in what asks the assistant to speak."""
        name = "tool_use" if options.get("tools") and "tool_use" in self.sources else "default"
        given = {"messages": list(messages), "add_generation_prompt": prompting}
        try:
            return self._compiled[name].render(
                {"tools": None, "documents": None} | self._tokens | options | given
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ChatError(f"the chat template refuses it: {error}") from error

    def turn(self, messages: Sequence[Message], options: dict[str, Any]) -> tuple[str, str]:
        """What the model reads before the last message, and what it has to write.

        Both come from the chat as it stood then. Templates such as Qwen3's render a turn in
        another way once a later one follows, and the model never writes it that way.
        """
        prompt = self.render(messages[:-1], True, options)
        whole = self.render(messages, False, options)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # Mistral's has the system's words only while the user has spoken last.
        if messages[0]["role"] == "system":
            return prompt, self.turn(messages[1:], options)[1]
        raise ChatError(
            "the chat template does not render a reply as the continuation of its prompt, which "
            f"ends in {prompt[-40:]!r}. Name one that does with --chat-template"
        )


class _Generation(jinja2.ext.Extension):
    """Lets `{% generation %}` pass. Few templates mark replies so, and `turn` needs no marks."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
