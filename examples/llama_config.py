"""Reads a model's `config.json` as Transformers 5 does, or refuses it by the setting at fault."""

import functools
from typing import Any

import numpy as np
from llama import Config

# Settings that change what the model computes, with the values that the Flax model implements.
# Each may also be absent or null. Transformers computes with no other but those read below.
_FIXED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "attention_chunk_size": [],
    "attention_dropout": [0],
    "auto_map": [{}],
    "configuration_files": [],
    "is_causal": [True],
    "mlp_bias": [False],
    "partial_rotary_factor": [1],
    "per_layer_config": [{}],
    "quantization_config": [],
    "rope_interleaved": [False],
    "transformers_weights": ["model.safetensors", "model.safetensors.index.json"],
}
# The kinds of model, with what Transformers takes for a setting that is absent.
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_EVERYTHING = 2**31 - 1  # The window of a layer that has none.
# The kinds of rotary embedding, with the settings of each.
_ROTARY = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}


class ModelError(ValueError):
    """The model cannot be used. The message says why, and what to do."""


def parse(settings: dict[str, Any]) -> Config:
    """Raises a `ModelError` for what it cannot honour, and a `KeyError` for what is missing."""
    if (kind := settings["model_type"]) not in list(_DEFAULTS):
        raise ModelError(
            f"This is a {kind!r} model, and the example implements "
            f"{', '.join(map(repr, _DEFAULTS))}. Use one such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    settings = {key: x for key, x in (_DEFAULTS[kind] | settings).items() if x is not None}
    size = functools.partial(_positive, settings, int)
    layers, heads, width = map(size, ["num_hidden_layers", "num_attention_heads", "hidden_size"])
    vocabulary, head_size = size("vocab_size"), size("head_dim", width // heads)
    shared, padding = size("num_key_value_heads", heads), settings.get("pad_token_id")
    allowed = _FIXED | {key: [True, False] for key in ("tie_word_embeddings", "use_sliding_window")}
    if kind == "qwen2":  # It has its biases, whatever this says.
        del allowed["attention_bias"]
    for key, values in allowed.items():
        if key in settings and settings[key] not in values:
            raise _unsupported(key, settings[key], " or ".join(map(repr, values or [None])))
    if heads % shared:
        raise _unsupported("num_key_value_heads", shared, f"divisors of its {heads} heads")
    if head_size % 2:
        raise _unsupported("head_dim", head_size, "even sizes")
    if padding is not None and padding not in range(-vocabulary, vocabulary):
        raise _unsupported("pad_token_id", padding, f"the ids of its {vocabulary} tokens")
    return Config(
        vocabulary=vocabulary,
        layers=layers,
        width=width,
        hidden=size("intermediate_size"),
        heads=heads,
        key_value_heads=shared,
        head_size=head_size,
        frequencies=tuple(_frequencies(_rotary(settings), head_size).tolist()),
        epsilon=_positive(settings, float, "rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
        padding=None if padding is None else padding % vocabulary,
        biases=kind == "qwen2",
        head_norms=kind == "qwen3",
        windows=_windows(settings, layers),
    )


def _windows(settings: dict[str, Any], layers: int) -> tuple[int, ...]:
    """Mistral's window is for every layer, and Qwen's for the later ones if it is turned on."""
    kind, has_window = settings["model_type"], "sliding_window" in settings
    if kind == "llama" and has_window:
        raise _unsupported("sliding_window", settings["sliding_window"], "None for a Llama")
    first = 0
    if kind.startswith("qwen"):
        has_window &= settings.get("use_sliding_window", False)
        first = settings.get("max_window_layers", 0)
        if type(first) is not int:
            raise _unsupported("max_window_layers", first, "whole numbers")
    usual = [_SLIDING if has_window and i >= first else _FULL for i in range(layers)]
    types, known = settings.get("layer_types", usual), [_FULL, *[_SLIDING] * has_window]
    if not (isinstance(types, list) and len(types) == layers and all(x in known for x in types)):
        choice = " or ".join(map(repr, known))
        raise _unsupported("layer_types", types, f"{choice} for each of its {layers} layers")
    if _SLIDING not in types:
        return ()
    window = min(_positive(settings, int, "sliding_window"), _EVERYTHING)
    return tuple(window if x == _SLIDING else _EVERYTHING for x in types)


def _rotary(settings: dict[str, Any]) -> dict[str, Any]:
    """Collects the rotary settings from their old and new places, as Transformers 5 ranks them."""
    old, new = (settings.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    place = "rope_scaling" if old else "rope_parameters"
    if not (isinstance(old, dict) and isinstance(new, dict)):
        raise _unsupported(place, old or new, "JSON objects")
    given = {key: value for key, value in (old or new).items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in list(_ROTARY):
        raise ModelError(
            f"The model has {kind!r} rotary scaling in {place}, and the example implements only "
            "'linear' and 'llama3'. Use another model."
        )
    if (share := given.pop("partial_rotary_factor", 1)) != 1:
        raise _unsupported(f"{place}.partial_rotary_factor", share, "1")
    trained_on, longest = "original_max_position_embeddings", "max_position_embeddings"
    for key in sorted(given.keys() - {"rope_theta", trained_on, *_ROTARY[kind]}):
        raise _unsupported(f"{place}.{key}", given[key], f"{kind!r} scaling without it")

    rope = {"rope_theta": settings.get("rope_theta", 10_000)} | given
    if new.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
        raise ModelError(
            f"The model's rope_scaling replaces its rope_parameters, so that rope_theta would be "
            f"{rope['rope_theta']} and not {new['rope_theta']}. Join the two in rope_parameters."
        )
    rope[trained_on] = settings.get(trained_on, given.get(trained_on, settings.get(longest, 2048)))
    return {key: _positive(rope, float, key) for key in ["rope_theta", *_ROTARY[kind]]}


def _frequencies(rope: dict[str, Any], head_size: int) -> np.ndarray:
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    if "low_freq_factor" not in rope:
        return frequencies / rope.get("factor", 1)
    # Llama 3 slows down only the pairs that turn too few times within the original context.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if high < low:
        raise _unsupported("high_freq_factor", high, "values from low_freq_factor on")
    return frequencies * np.interp(turns, [low, high], [1 / rope["factor"], 1])


def _positive(settings: dict[str, Any], kind: type, key: str, default: Any = None) -> Any:
    value = settings[key] if default is None else settings.get(key, default)
    if type(value) not in (int, kind) or not 0 < value < np.inf:
        raise _unsupported(key, value, f"positive {'whole ' * (kind is int)}numbers")
    return value


def _unsupported(key: str, value: Any, supported: str) -> ModelError:
    return ModelError(
        f"The model has {key}={value!r}, and the example implements only {supported}. "
        "Correct its config.json if that is a mistake, or use another model."
    )
