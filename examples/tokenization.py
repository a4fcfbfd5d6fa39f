"""A model's tokenizer, and what its folder says of the special tokens."""

import functools
import json
import pathlib
from typing import Any

import numpy as np
import tokenizers
from llama_config import ModelError


class Tokenizer:
    """`tokenizer.json`, without the truncation or padding that it may have been saved with.

    Attributes:
      special: The id of each special token, such as the one that ends a turn.
    """

    def __init__(self, folder: pathlib.Path, vocabulary: int):
        self.folder, self._vocabulary, self._file = folder, vocabulary, folder / "tokenizer.json"
        try:
            settings = json.loads(self._file.read_bytes()) | {"truncation": None, "padding": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        except Exception as error:  # The library raises nothing narrower.
            raise _damaged(self._file, error) from error
        # From tokenizers 1.0 on, only a compiled one encodes.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        added = settings.get("added_tokens", [])
        self.special: dict[str, int] = {x["content"]: x["id"] for x in added if x["special"]}

    def encode(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        encoded = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        ids = np.array(encoded.ids, np.int32)
        if ids.max(initial=0) >= self._vocabulary:
            raise ModelError(
                f"{self._file} gives the id {ids.max()}, but the model has {self._vocabulary} "
                "tokens. Use the model's own tokenizer."
            )
        return ids

    def decode(self, ids: np.ndarray) -> str:
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """`tokenizer_config.json`. Older folders name their tokens in a second file."""
        config = self._read("tokenizer_config.json")
        if "added_tokens_decoder" in config:
            return config
        return config | self._read("special_tokens_map.json")

    @functools.cached_property
    def named(self) -> dict[str, str]:
        """The tokens that have names, such as "eos_token"."""
        found = {name: x for name, x in self.settings.items() if name.endswith("_token")}
        found = {name: x.get("content") if isinstance(x, dict) else x for name, x in found.items()}
        return {name: x for name, x in found.items() if isinstance(x, str)}

    @functools.cached_property
    def stops(self) -> list[str]:
        """The tokens at which Transformers stops generating."""
        ids = np.ravel(self._read("generation_config.json").get("eos_token_id", [])).tolist()
        end = self.named.get("eos_token")
        return [token for token, i in self.special.items() if i in ids or token == end]

    def _read(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        try:
            return {**json.loads(file.read_bytes())} if file.exists() else {}
        except (OSError, TypeError, ValueError) as error:
            raise _damaged(file, error) from error


def _damaged(file: pathlib.Path, error: Exception) -> ModelError:
    return ModelError(f"Cannot read {file}: {error}. Copy or download it again.")
