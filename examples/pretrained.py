"""A model in the folder layout of Hugging Face: its config, tokenizer and weights."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import pathlib
import shutil
from typing import Any

import chat_template
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from llama import Config, Llama
from llama_config import ModelError
from llama_config import parse as _config
from tokenization import Tokenizer

import zero_jax
from zero_jax import weights

# What Transformers needs beside the config and the weights.
_COMPANIONS = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def tensor_of(path: tuple[Any, ...], leaf: Any) -> weights.Tensor:
    """Where Transformers keeps each of `Llama`'s params. Its kernels are transposed."""
    module, is_kernel = ".".join(path[:-1]), path[-1] == "kernel"
    if path[0] == "layers":
        inner, kind = module.removeprefix("layers."), "bias" if path[-1] == "bias" else "weight"
        names = [f"model.layers.{i}.{inner}.{kind}" for i in range(leaf.shape[0])]
        return weights.Tensor(names, axes=(2, 1) if is_kernel else None)
    if module == "lm_head":
        return weights.Tensor(_HEAD, axes=(1, 0))
    return weights.Tensor(f"model.{module}.weight")


def adapter_tensor_of(path: tuple[Any, ...], leaf: Any) -> weights.Tensor:
    """Where PEFT keeps each leaf of `Llama`'s "lora" collection."""
    module, factor = ".".join(path[1:-1]), path[-1].upper()
    layers = (f"base_model.model.model.layers.{i}" for i in range(leaf.shape[0]))
    return weights.Tensor([f"{x}.{module}.lora_{factor}.weight" for x in layers], axes=(2, 1))


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model's folder, and what its `config.json` says.

    Attributes:
      embedding: The name of the stored embedding. A tied model may keep it as its output layer.
    """

    folder: pathlib.Path
    settings: dict[str, Any]
    config: Config
    embedding: str = _EMBEDDING

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        """Opens a local folder, or else downloads the model of that name."""
        folder = pathlib.Path(name).expanduser()
        if not folder.exists():
            if folder.is_absolute() or name.startswith(".") or len(folder.parts) > 2:
                raise ModelError(f"The model's folder {folder} does not exist.")
            # Refuses a model before its weights arrive.
            cls._read(_download(name, ["config.json", "adapter_config.json"]))
            folder = _download(name, ["config.json", "model*.safetensors*", *_COMPANIONS])
        return cls._read(folder)._tied_as_stored()

    @classmethod
    def _read(cls, folder: pathlib.Path) -> "Pretrained":
        if (folder / "adapter_config.json").exists():
            raise ModelError(
                f"{folder} has adapter_config.json, and the example cannot apply PEFT's adapters. "
                "Merge them into their model with `merge_and_unload`, and name that folder."
            )
        file = folder / "config.json"
        try:
            settings = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {file}: {error}. Name a model's folder.") from error
        if not isinstance(settings, dict):
            raise ModelError(f"{file} is not a JSON object. Copy or download it again.")
        try:
            return cls(folder, settings, _config(settings))
        except KeyError as error:
            raise ModelError(f"{file} lacks {error}. Copy or download it again.") from error

    def _tied_as_stored(self) -> "Pretrained":
        """As in Transformers, a stored output layer overrules a config that says it is tied."""
        stored = _stored_dtypes(self.folder)
        if not self.config.tied or _HEAD not in stored:
            return self
        if _EMBEDDING not in stored:
            return dataclasses.replace(self, embedding=_HEAD)
        like = np.empty((self.config.vocabulary, self.config.width), np.float32)
        both = weights.load(self.folder, {_EMBEDDING: like, _HEAD: like}, ignore="*")
        tied = np.array_equal(both[_EMBEDDING], both[_HEAD])
        return dataclasses.replace(self, config=dataclasses.replace(self.config, tied=tied))

    def _tensor_of(self, path: tuple[Any, ...], leaf: Any) -> weights.Tensor:
        is_embedding = path[0] == "embed_tokens"
        return weights.Tensor(self.embedding) if is_embedding else tensor_of(path, leaf)

    def fingerprint(self) -> str:
        """Tells this model from others of its shape, wherever its folder is."""
        digest = hashlib.sha256(repr(sorted(self.settings.items())).encode())
        for file in sorted(self.folder.glob("*.safetensors")):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return f"with hash {digest.hexdigest()[:12]}"

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.config.vocabulary)

    def encode(self, text: str) -> np.ndarray:
        return self.tokenizer.encode(text)

    def stored_dtype(self) -> np.dtype:
        """The narrowest dtype that keeps every bit of the weights."""
        stored = _stored_dtypes(self.folder)
        found = {dtype for name, dtype in stored.items() if not name.endswith("inv_freq")}
        return jnp.dtype({"BF16": "bfloat16", "F16": "float16"}.get(" ".join(found), "float32"))

    def load(self, zero: zero_jax.Zero, dtype: Any, quantize: str | None = None) -> Any:
        """Returns the params in shards. No host or device holds the whole model on the way."""
        shapes = jax.eval_shape(Llama(self.config).init, jax.random.key(0), jnp.zeros((1, 1), int))
        # The rotary table follows from the config, and a tied output layer is the embedding.
        ignore = ["*.rotary_emb.inv_freq", *[_HEAD] * self.config.tied]
        like = zero.shard(shapes["params"], dtype)
        return weights.load(
            self.folder, like, names=self._tensor_of, ignore=ignore, quantize=quantize
        )

    def load_masters(self, opt_state: Any, params: Any) -> Any:
        return weights.load_masters(self.folder, opt_state, params, names=self._tensor_of)

    def export(
        self,
        folder: pathlib.Path,
        params: Any,
        opt_state: Any,
        dtype: str,
        adapter: pathlib.Path | None = None,
        template: chat_template.Template | None = None,
    ) -> None:
        """Writes a folder that Transformers can load, with the `template` that was trained on."""
        weights.save(
            folder, params, opt_state, names=tensor_of, adapter=adapter, dtype=dtype, overwrite=True
        )
        changed = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": self.config.tied}
        settings = self.settings | changed
        settings.pop("transformers_weights", None)
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        for name in _COMPANIONS:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)
        if template and list(template.sources) == ["default"]:  # It overrules any other.
            (folder / chat_template.FILE).write_bytes(template.sources["default"].encode())


def _download(name: str, patterns: list[str]) -> pathlib.Path:
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Each version of the client has its own network errors.
        raise ModelError(
            f"{name!r} is not a folder, and could not be downloaded from Hugging Face: {error}"
        ) from error


def _stored_dtypes(folder: pathlib.Path) -> dict[str, str]:
    single, dtypes = folder / "model.safetensors", dict[str, str]()
    for file in [single] if single.exists() else folder.glob("*.safetensors"):
        # `weights.load` will say what is wrong with a damaged file.
        with contextlib.suppress(safetensors.SafetensorError):
            opened = safetensors.safe_open(file, "numpy")
            dtypes |= {name: opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118
    return dtypes
