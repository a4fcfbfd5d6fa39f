"""Reads chats, completions and preferences from JSON Lines, with the fields that TRL gives them."""

import json
import pathlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from chat_template import ChatError, Message, Template
from corpus import CorpusError, as_seen
from packing import Document
from tokenization import Tokenizer

Record = dict[str, Any]
T = TypeVar("T")
_ROLES = ["system", "user", "assistant", "tool"]


def read(text: str, path: pathlib.Path, convert: Callable[[Record], T]) -> dict[int, T]:
    """What `convert` makes of each record in the decoded text of `path`, by its line's number."""
    found = {}
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also cut at U+2028.
        try:
            if line.strip():
                found[number] = convert(_record(line))
        except ChatError as error:
            raise CorpusError(f"{path}, line {number}: {str(error).rstrip('.')}.") from error
    if len(found) < 2:
        raise CorpusError(f"{path} needs at least two records: to train on, and to validate on.")
    return found


def _record(line: str) -> Record:
    if line.lstrip().startswith("["):
        raise ChatError("this is an array. Give each record a line, as `jq -c '.[]'` does")
    try:
        record = json.loads(line, object_pairs_hook=_fields)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ChatError(
            f"this is not JSON. {error.msg.removesuffix(' at')} at column {error.colno}. Each "
            "line has to be one whole object, with no comma after it"
        ) from error
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ChatError(f"{half!r} is half of a character. Complete or remove it") from error
    if not isinstance(record, dict):
        raise ChatError(f"expected an object, got {_short(record)}")
    return record


def _fields(pairs: list[tuple[str, Any]]) -> Record:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ChatError(f'an object has "{max(keys, key=keys.count)}" twice. Keep one')
    return {key: as_seen(x) if isinstance(x, str) else x for key, x in fields.items()}


class Encoder:
    """Makes documents of records. With `raw`, or with no template, strings stay as they are."""

    def __init__(self, tokenizer: Tokenizer, template: Template | None, raw: bool = False):
        self.tokenizer, self.template, self.raw = tokenizer, template, raw or not template
        self._special = "|".join(map(re.escape, tokenizer.special)) or "(?!)"

    def example(self, record: Record) -> list[Document]:
        """A chat, a prompt with its completion, or a text."""
        has = {key for key, value in record.items() if value is not None}
        if "messages" in has and "completion" not in has:
            return self._chat(record, [], _messages(record, "messages"))
        if {"prompt", "completion"} <= has and "messages" not in has:
            return self._answer(record, "completion")
        if "text" in has and not has & {"prompt", "completion"}:
            return [self._continuation("", _string(record, "text"))]
        raise ChatError(
            'expected one of "messages", "prompt" with "completion", or "text", got the fields '
            f"{_short(sorted(has))}"
        )

    def preference(self, record: Record) -> tuple[list[Document], list[Document]]:
        """The chosen and the rejected answer, each after their prompt."""
        chosen, rejected = record.get("chosen"), record.get("rejected")
        if chosen is None or rejected is None:
            has = sorted(key for key, value in record.items() if value is not None)
            raise ChatError(f'expected "chosen" and "rejected", got the fields {_short(has)}')
        if isinstance(chosen, list) and isinstance(rejected, list):
            chats = _messages(record, "chosen"), _messages(record, "rejected")
            prompt = _messages(record, "prompt") if isinstance(record.get("prompt"), list) else []
            if chats[0][0]["role"] in ("system", "user") and chats[0][: len(prompt)] == prompt:
                # Whole chats, whose prompt is what they share. They may repeat it in "prompt".
                same = [a == b for a, b in zip(chats[0][:-1], chats[1][:-1], strict=False)]
                if not (n := [*same, False].index(False)):
                    raise ChatError('"chosen" and "rejected" do not start with the same prompt')
                a, b = (self._chat(record, chat[:n], chat[n:]) for chat in chats)
                return a, b
        return self._answer(record, "chosen"), self._answer(record, "rejected")

    def _answer(self, record: Record, key: str) -> list[Document]:
        prompt, answer = record.get("prompt"), record[key]
        if prompt is None:
            raise ChatError(f'"{key}" has no "prompt"')
        if isinstance(prompt, str) and isinstance(answer, str):
            if self.raw:
                return [self._continuation(prompt, _string(record, key))]
            if found := re.search(self._special, prompt):
                raise ChatError(
                    f"the prompt has {found[0]} already, and would get the chat template again. "
                    "Pass --raw to take the strings as they are"
                )
        before, after = _messages(record, "prompt", "user"), _messages(record, key, "assistant")
        return self._chat(record, before, after)

    def _chat(self, record: Record, prompt: list[Message], rest: list[Message]) -> list[Document]:
        """Documents in which each of the assistant's turns in `rest` is a target once."""
        if not self.template:
            raise ChatError(
                "these are messages, and the model has no chat template. Use an instruction-tuned "
                "model, or name a template with --chat-template"
            )
        messages, options = prompt + rest, _options(record)
        if record.get("system") and messages[0]["role"] != "system":
            raise ChatError(
                'its "system" field would be left out. Make that the first message, with the role '
                '"system", or remove it'
            )
        ends = [i for i, x in enumerate(rest, len(prompt) + 1) if _is_target(x)]
        if not ends:
            raise ChatError("the assistant has no turn to train on")
        if ends[0] == 1:
            raise ChatError("the assistant speaks first, and so has no prompt")
        _check_nothing_is_lost(self.template, messages[: ends[-1]], options)
        groups: list[list[tuple[str, str]]] = []
        for end in ends:
            before, reply = self.template.turn(messages[:end], options)
            _check_is_written(messages[end - 1], before + reply)
            # Turns share a document as long as the template leaves the earlier ones as they were.
            if not groups or not before.startswith("".join(groups[-1][-1])):
                groups.append([])
            groups[-1].append((before, self._until_its_end(reply)))
        return [self._document(turns) for turns in groups]

    def _until_its_end(self, reply: str) -> str:
        """The model stops at the token that ends its turn. The template writes what follows."""
        if ends := [reply.rindex(x) + len(x) for x in self.tokenizer.stops if x in reply]:
            return reply[: max(ends)]
        return re.sub(rf"({self._special})\s+$", r"\1", reply)  # A base model's are not listed.

    def _document(self, turns: list[tuple[str, str]], add_special_tokens: bool = False) -> Document:
        """The text is encoded whole, so a token across the start of a reply is the reply's."""
        tokens = self.tokenizer.encode("".join(turns[-1]), add_special_tokens)

        def end_of(text: str) -> int:
            start = self.tokenizer.encode(text, add_special_tokens)[: len(tokens)]
            return int(np.argmin(np.append(start == tokens[: len(start)], False)))

        is_target = np.zeros(len(tokens), bool)
        for before, reply in turns:
            is_target[max(end_of(before), 1) : end_of(before + reply)] = True
        return Document(tokens, is_target)

    def _continuation(self, prompt: str, completion: str) -> Document:
        if not (end := self.tokenizer.named.get("eos_token")):
            raise ChatError("the model's tokenizer_config.json has no eos_token to end this with")
        return self._document([(prompt, completion.removesuffix(end) + end)], True)


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _string(record: Record, key: str) -> str:
    if not (isinstance(record[key], str) and record[key].strip()):
        raise ChatError(f'"{key}" should be some text, got {_short(record[key])}')
    return record[key]


def _messages(record: Record, key: str, role: str | None = None) -> list[Message]:
    """Given a `role`, a string stands for one message of its."""
    if role and isinstance(record[key], str):
        return [{"role": role, "content": _string(record, key)}]
    if not (isinstance(record[key], list) and record[key]):
        raise ChatError(f'"{key}" should be a list of messages, got {_short(record[key])}')
    return [_message(x, f'message {i} of "{key}"') for i, x in enumerate(record[key], 1)]


def _message(message: Any, name: str) -> Message:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        roles = ", ".join(_ROLES)
        raise ChatError(f'{name} needs a "role", which is one of {roles}. Got {_short(message)}')
    # Tables such as Parquet give every message the fields of all, with nulls.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):  # Templates for text would print the list, or nothing.
        parts = [x.get("text") if isinstance(x, dict) else None for x in content]
        content = "".join(map(str, parts)) if all(isinstance(x, str) for x in parts) else content
    if not isinstance(content, str):
        raise ChatError(f'{name} needs text as its "content", got {_short(content)}')
    if message.get("weight", 1) not in (0, 1):
        raise ChatError(f'{name} has the "weight" {_short(message["weight"])}. Use 0 or 1')
    if _is_target(message) and not (content.strip() or message.get("tool_calls")):
        raise ChatError(f"{name} is empty, and would teach the assistant to say nothing")
    return message | {"content": content}


def _options(record: Record) -> dict[str, Any]:
    """What the template gets beside the messages."""
    options, tools = record.get("chat_template_kwargs") or {}, record.get("tools") or None
    if not isinstance(options, dict):
        raise ChatError(f'"chat_template_kwargs" should be an object, got {_short(options)}')
    if isinstance(tools, str):  # As data sets store them, since their schemas vary.
        tools = _record(f'{{"tools": {tools}}}')["tools"]
    return options | {"tools": tools} if tools else options


def _check_nothing_is_lost(template: Template, chat: list[Message], options: Record) -> None:
    """Templates pass in silence over what they do not know, such as tools or a system's role."""

    def text(chat: list[Message], options: Record) -> str:
        return template.render(chat[:-1], True, options) + template.render(chat, False, options)

    changes = {"tools": (chat, options | {"tools": None})} if options.get("tools") else {}
    for i, message in enumerate(chat):
        if message["role"] in ("system", "tool"):
            what, other = f"{message['role']} messages", message | {"content": "?"}
        elif message.get("tool_calls"):
            what, other = "tool calls", {k: x for k, x in message.items() if k != "tool_calls"}
        else:
            continue
        if other != message:
            changes.setdefault(what, ([*chat[:i], other, *chat[i + 1 :]], options))
    whole = text(chat, options) if changes else ""
    for what, changed in changes.items():
        try:
            is_lost = text(*changed) == whole
        except ChatError:  # Then it did notice the change.
            continue
        if is_lost:
            raise ChatError(
                f"it has {what}, which the chat template leaves out. Remove them, or name another "
                "template with --chat-template"
            )


def _check_is_written(reply: Message, text: str) -> None:
    """Some templates drop the reasoning even of the last turn. A tool call may replace the text."""
    said = f"{reply.get('reasoning_content', '')} {reply['content']}"
    lost = set(re.findall(r"\w+", said)) - set(re.findall(r"\w+", text))
    if not reply.get("tool_calls") and (lost := {word for word in lost if word not in text}):
        raise ChatError(
            f"the chat template leaves out part of a reply, such as {min(lost)!r}. Remove that "
            "part, or name another template with --chat-template"
        )


def _short(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
