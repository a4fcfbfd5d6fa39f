"""Shows what was done to activations."""

from zero_jax._core.units import size
from zero_jax._passes.activations.summary import Activations
from zero_jax._planning.display import Table


def activation_sections(found: Activations) -> list[Table | str]:
    changes = {"Recomputed": found.recomputed, "Tiled": found.tiled, "Offloaded": found.offloaded}
    text = f"The budget for temporaries is {size(found.budget)}. "
    text += found.changes() or f"As written, they take about {size(found.as_written)}."
    if found.kept:
        text += f" Weights of {size(found.kept)} are gathered once for the whole step."
    if not found.fits:
        changes["The budget is not met. The largest tensors that remain"] = found.largest
    return [text] + [
        Table(
            title,
            ("from", "type", "a device", ""),
            "<<><",
            [(x.source, x.type, size(x.bytes), x.note) for x in tensors],
        )
        for title, tensors in changes.items()
        if tensors
    ]
