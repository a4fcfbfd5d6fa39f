"""A Llama model in the folder layout of Hugging Face: its config, tokenizer and weights."""

import dataclasses
import hashlib
import json
import pathlib
import shutil
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from llama import Config, Llama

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
# Settings that the Flax model has only one value for.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "quantization_config": None,
}


class ModelError(ValueError):
    """The model cannot be used. The message says why, and what to do."""


def tensor_of(path: tuple[Any, ...], leaf: Any) -> weights.Tensor:
    """Where Transformers keeps each of `Llama`'s params. Its kernels are transposed."""
    module, is_kernel = ".".join(path[:-1]), path[-1] == "kernel"
    if path[0] == "layers":
        inner = module.removeprefix("layers.")
        names = [f"model.layers.{i}.{inner}.weight" for i in range(leaf.shape[0])]
        return weights.Tensor(names, axes=(2, 1) if is_kernel else None)
    if module == "lm_head":
        return weights.Tensor("lm_head.weight", axes=(1, 0))
    return weights.Tensor(f"model.{module}.weight")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model's folder, and what its `config.json` says."""

    folder: pathlib.Path
    settings: dict[str, Any]
    config: Config

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        """Opens a local folder, or else downloads the model of that name."""
        folder = pathlib.Path(name).expanduser()
        if folder.exists():
            return cls._read(folder)
        if folder.is_absolute() or name.startswith(".") or len(folder.parts) > 2:
            raise ModelError(f"The model's folder {folder} does not exist.")
        cls._read(_download(name, ["config.json"]))  # Refuses a model before its weights arrive.
        return cls._read(_download(name, ["config.json", "model*.safetensors*", *_COMPANIONS]))

    @classmethod
    def _read(cls, folder: pathlib.Path) -> "Pretrained":
        file = folder / "config.json"
        try:
            settings = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {file}: {error}. Name a model's folder.") from error
        try:
            return cls(folder, settings, _config(settings))
        except KeyError as error:
            raise ModelError(f"{file} lacks {error}. Copy or download it again.") from error

    def fingerprint(self) -> str:
        """Tells this model from others of its shape, wherever its folder is."""
        digest = hashlib.sha256(repr(sorted(self.settings.items())).encode())
        for file in sorted(self.folder.glob("*.safetensors")):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return f"with hash {digest.hexdigest()[:12]}"

    def encode(self, text: str) -> np.ndarray:
        file = self.folder / "tokenizer.json"
        try:
            settings = json.loads(file.read_bytes()) | {"truncation": None, "padding": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"Cannot read {file}: {error}. Copy or download it again.") from error
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
            tokenizer = tokenizer.compile()
        ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
        if ids.max(initial=0) >= self.config.vocabulary:
            raise ModelError(
                f"{file} gives the id {ids.max()}, but the model has {self.config.vocabulary} "
                "tokens. Use the model's own tokenizer."
            )
        return ids

    def load(self, zero: zero_jax.Zero, dtype: Any) -> Any:
        """Returns the params in shards. No host or device holds the whole model on the way."""
        shapes = jax.eval_shape(Llama(self.config).init, jax.random.key(0), jnp.zeros((1, 1), int))
        # Some files also store the rotary table, or a second copy of a tied embedding.
        ignore = ["*.rotary_emb.inv_freq", *["lm_head.weight"] * self.config.tied]
        like = zero.shard(shapes["params"], dtype)
        return weights.load(self.folder, like, names=tensor_of, ignore=ignore)

    def load_masters(self, opt_state: Any, params: Any) -> Any:
        return weights.load_masters(self.folder, opt_state, params, names=tensor_of)

    def export(self, folder: pathlib.Path, params: Any, opt_state: Any, dtype: str) -> None:
        """Writes a folder that Transformers can load, replacing any model there."""
        weights.save(folder, params, opt_state, names=tensor_of, dtype=dtype, overwrite=True)
        settings = self.settings | {"dtype": dtype, "torch_dtype": dtype}
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        for name in _COMPANIONS:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)


def _download(name: str, patterns: list[str]) -> pathlib.Path:
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Each version of the client has its own network errors.
        raise ModelError(
            f"{name!r} is not a folder, and could not be downloaded from Hugging Face: {error}"
        ) from error


def _config(settings: dict[str, Any]) -> Config:
    if settings["model_type"] != "llama":
        raise ModelError(
            f"This is a {settings['model_type']!r} model, and the example implements 'llama'. "
            "Use one such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    for key, value in _FIXED.items():
        if settings.get(key, value) != value:
            raise ModelError(
                f"The model has {key}={settings[key]!r}, and the example implements only {value!r}."
            )
    heads = settings["num_attention_heads"]
    head_size = settings.get("head_dim") or settings["hidden_size"] // heads
    return Config(
        vocabulary=settings["vocab_size"],
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        hidden=settings["intermediate_size"],
        heads=heads,
        key_value_heads=settings.get("num_key_value_heads") or heads,
        head_size=head_size,
        frequencies=tuple(_frequencies(settings, head_size).tolist()),
        epsilon=settings.get("rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
    )


def _frequencies(settings: dict[str, Any], head_size: int) -> np.ndarray:
    # Transformers 5 moved these settings into `rope_parameters`.
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000))
    frequencies = float(theta) ** (-np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ModelError(f"The model has {kind!r} rotary scaling, and the example only 'llama3'.")
    # Pairs that turn too few times within the original context are slowed down.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    ends = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return frequencies * np.interp(turns, ends, [1 / rope["factor"], 1])
