"""Reads and spells counts and sizes."""

import decimal
import re

_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?"
COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
BYTES = {"b": 1} | {
    f"{prefix}{kind}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for kind, base in (("b", 1000), ("ib", 1024))
}


def quantity(text: str, units: dict[str, int]) -> decimal.Decimal | None:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", text.strip().lower())
    if not match or match[3] not in units:
        return None
    return decimal.Decimal(re.sub("[,_]", "", match[1]) + (match[2] or "")) * units[match[3]]


def size(count: float) -> str:
    """Spells a number of bytes."""
    scale, name = unit(count)
    return f"{count:.0f} B" if scale == 1 else f"{count / scale:.2f} {name}"


def unit(count: float) -> tuple[int, str]:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 5)
    return 1024**power, ("B", "KiB", "MiB", "GiB", "TiB", "PiB")[power]
