"""Reads the three batch sizes, of which any two give the third."""

import dataclasses

from zero_jax._deepspeed import auto, kinds
from zero_jax._deepspeed.section import Section

_GLOBAL, _ROWS, _STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


@dataclasses.dataclass(frozen=True)
class Batch:
    """The rows of one optimizer step: `size` in all, as `microbatches` of `rows` on each device."""

    size: int
    rows: int
    microbatches: int


def read(root: Section, devices: int) -> Batch:
    keywords = root.keywords
    # 0 stands for a size that is still open.
    sizes = {key: root.get(key, kinds.integer(1), 0, fill=0) for key in (_GLOBAL, _ROWS, _STEPS)}
    if not sizes[_GLOBAL] and not sizes[_ROWS]:
        if _GLOBAL in keywords.given:
            sizes[_GLOBAL] = root.get(_GLOBAL, kinds.integer(1))
        elif _ROWS not in keywords.given and auto.is_auto(root.raw(_GLOBAL)):
            sizes[_ROWS] = keywords.default(_ROWS)
        else:
            sizes[_ROWS] = root.get(_ROWS, kinds.integer(1)) or 1

    size, rows, steps = sizes.values()
    steps = steps or (size // (rows * devices) if size and rows else 1) or 1
    rows = rows or size // (steps * devices) or 1
    if size not in (0, rows * steps * devices):
        raise _inconsistent(sizes, devices, rows * steps * devices)
    return Batch(rows * steps * devices, rows, steps)


def _inconsistent(sizes: dict[str, int], devices: int, nearest: int) -> ValueError:
    given = ", ".join(f"{key} is {size}" for key, size in sizes.items() if size)
    fitting, rest = divmod(sizes[_GLOBAL], (sizes[_ROWS] or 1) * (sizes[_STEPS] or 1))
    mesh = f" Or use a mesh with {fitting} data-parallel device{'s' * (fitting > 1)}."
    return ValueError(
        f"The batch sizes do not fit {devices} data-parallel device{'s' * (devices > 1)}: {given}. "
        f"{_GLOBAL} must equal {_ROWS} * {_STEPS} * {devices}, so make it {nearest} or change the "
        f"others.{mesh if sizes[_ROWS] and not rest else ''}"
    )
