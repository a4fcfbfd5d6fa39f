"""Counts the weights in safetensors files from their headers."""

import contextlib
import json
import math
import pathlib
import re
from collections.abc import Mapping

from zero_jax.weights._adapters import CONFIG_FILE
from zero_jax.weights._headers import SUFFIX, Header, local_path, read_headers

# How a name gives its format away, even where the codes are packed into floats.
_FORMATS = {
    "bitsandbytes": r"\.(quant_state\.bitsandbytes\w+|absmax|SCB)$",
    "GPTQ or AWQ": r"\bqweight$",
    "HQQ": r"\bW_q$",
    "compressed-tensors": r"\.(weight_packed|bitmask)$",
}
_CODES = ("I8", "U8", "I16", "U16", "I32", "U32")
_CODE_NAME = re.compile(r"(weight|kernel|embedding|blocks)$")
# Tables of indices are a smaller share of a model than this.
_MOST_INDICES = 0.05
_ADAPTER_FILE = re.compile(r"(\d+_)?adapter(s|_model)?[.-]")
# The first key that is an adapter's, in LoRA, its variants, IA3 and prompt tuning.
_ADAPTER_KEY = re.compile(
    r"(?<![^./])(\w*_)?(lora|adapters?|hada|lokr|b?oft|vera|ia3|prompt_embeddings)(?![a-z])",
    re.IGNORECASE,
)
_STATE_FILE = re.compile(r"(optim|optimizer|opt_state)(?![a-z])")
_STATE_KEY = re.compile(
    r"\b(opt_state|optimizer(_state)?|exp_avg\w*|momentum_buffer|square_avg)\b"
    r"|^\d+[./](mu|trace|v_row|v_col)\b"  # The state of an optax chain.
)
# Models have layers with these names too, but not both for the same weights.
_MOMENTS = {"mu": "nu", "m": "v"}
# State that is a smaller share of a file than this, such as an adapter's, hardly changes the plan.
_MOST_STATE = 0.05


def weight_shapes(path: str) -> dict[str, tuple[int, ...]]:
    """The shape of each weight. It refuses files whose headers do not tell them."""
    given = local_path(path)
    # These have no headers to go by: an adapter's config, its pickle, or a folder of those.
    if given.is_file() and given.name in (CONFIG_FILE, "adapter_model.bin"):
        raise _adapter_error(path, given.name, given.parent)
    if (given / CONFIG_FILE).exists() and not any(given.glob(f"*{SUFFIX}")):
        raise _adapter_error(path, CONFIG_FILE, given)
    headers = read_headers(path)
    _check_is_model(path, headers)
    _check_complete(headers)
    headers = {name: x for name, x in headers.items() if not _is_mask(name, x)}
    # An 8-bit or narrower float is one weight, and the scales beside it are none.
    narrow = {_layer(name) for name, x in headers.items() if re.match(r"F[468](_|$)", x.dtype)}
    shapes = {
        name: x.shape
        for name, x in headers.items()
        if x.dtype.startswith(("F", "BF"))
        and not (narrow and _is_scale(name) and (_layer(name) in narrow or _size(x) == 1))
    }
    count = sum(map(math.prod, shapes.values()))
    if evidence := _quantization(headers, count):
        raise ValueError(
            f"{path} is quantized ({evidence}), so its shapes do not give the count of weights. "
            "Pass that count, such as 7.5B, or the unquantized model."
        )
    if not count:
        raise ValueError(f"{path} holds no floating-point weights. Pass their count instead.")
    return shapes


def _check_is_model(path: str, headers: Mapping[str, Header]) -> None:
    if not headers:
        return
    file = next(iter(headers.values())).file
    if evidence := _optimizer_state(headers) or (_STATE_FILE.match(file.name) and file.name):
        raise ValueError(
            f"{path} holds an optimizer's state ({evidence!r}), which would count as weights. Pass "
            "a file or folder with only the model, or its count of weights, such as 7.5B."
        )
    if evidence := _lone_adapter(headers) or (_ADAPTER_FILE.match(file.name) and file.name):
        raise _adapter_error(path, evidence, file.parent)


def _optimizer_state(headers: Mapping[str, Header]) -> str | None:
    """Names a tensor of state, if there is enough of it to matter."""

    def is_moment(name: str) -> bool:
        twins = (re.sub(rf"\b{a}\b", b, name, count=1) for a, b in _MOMENTS.items())
        return any(twin != name and headers.get(twin) == headers[name] for twin in twins)

    state = {x: _size(headers[x]) for x in headers if _STATE_KEY.search(x) or is_moment(x)}
    matters = sum(state.values()) > _MOST_STATE * sum(map(_size, headers.values()))
    return max(state, key=state.__getitem__) if matters else None


def _lone_adapter(headers: Mapping[str, Header]) -> str | None:
    """Names a tensor of an adapter, if most of the layers that it adapts have no matrix here."""
    keys = {name: _ADAPTER_KEY.search(name) for name in headers}
    # The first key may be that of a tree of adapters, beside the tree of the model.
    adapted = {re.sub(r"^\w+(?=[./].)", "", x[: key.start()]): x for x, key in keys.items() if key}
    matrices = [name for name, key in keys.items() if not key and len(headers[name].shape) > 1]
    lone = [x for layer, x in adapted.items() if not any(layer in m for m in matrices)]
    return lone[0] if 2 * len(lone) > len(adapted) else None


def _adapter_error(path: str, evidence: str, folder: pathlib.Path) -> ValueError:
    config = {}
    with contextlib.suppress(OSError, ValueError, TypeError):  # It only makes the advice exact.
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    base, rank = config.get("base_model_name_or_path"), config.get("r", "RANK")
    return ValueError(
        f"{path} is an adapter ({evidence!r}), without the weights that it adapts. Pass the folder "
        f"of {base or 'its base model'}, or that model's count of weights, and add --lora {rank}."
    )


def _quantization(headers: Mapping[str, Header], floats: int) -> str | None:
    """Names a tensor of codes, if there is one."""
    for format, pattern in _FORMATS.items():
        for name in (name for name in headers if re.search(pattern, name)):
            return f"{name!r} is from {format}"
    scaled = {_layer(name) for name in headers if _is_scale(name)}
    matrices = {
        name: x
        for name, x in headers.items()
        if x.dtype in _CODES and (x.dtype in ("I8", "U8") or (len(x.shape) > 1 and x.shape[0] > 1))
    }
    too_many = sum(map(_size, matrices.values())) > _MOST_INDICES * floats
    for name, x in matrices.items():
        if too_many or _CODE_NAME.search(name) or _layer(name) in scaled:
            return f"{name!r} holds {x.dtype} codes"
    return None


def _check_complete(headers: Mapping[str, Header]) -> None:
    files = {x.file.name for x in headers.values()}
    for file in files:
        if (part := re.search(r"-\d+-of-(\d+)[.-]", file)) and len(files) == 1 < int(part[1]):
            raise ValueError(
                f"{file} is one of a model's {int(part[1])} files. Pass a folder with them all and "
                "their index, or the count of weights."
            )


def _is_mask(name: str, x: Header) -> bool:
    """Whether it is an attention mask, which the files of GPT-2 and its kin keep in each layer."""
    is_square = len(x.shape) == 4 and x.shape[:2] == (1, 1) and x.shape[2] == x.shape[3]
    return is_square and name.endswith(("bias", "mask"))


def _is_scale(name: str) -> bool:
    return "scale" in name.removeprefix(_layer(name))


def _layer(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def _size(x: Header) -> int:
    return math.prod(x.shape)
