"""Counts the weights in safetensors files from their headers."""

import math
import re
from collections.abc import Mapping

from zero_jax.weights._headers import Header, read_headers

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


def weight_shapes(path: str) -> dict[str, tuple[int, ...]]:
    """The shape of each weight. It refuses files whose headers do not tell them."""
    headers = read_headers(path)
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
