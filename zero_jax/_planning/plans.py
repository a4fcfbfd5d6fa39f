"""`Plan`: candidate settings side by side, and the one to use."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from zero_jax._core.units import size
from zero_jax._planning import recipes
from zero_jax._planning.candidates import Candidate
from zero_jax._planning.display import Result, Table
from zero_jax._planning.targets import Target


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Result):
    """Whether each setting fits some hardware.

    Attributes:
      target: The hardware's name.
      mesh: The size of each mesh axis, slowest first.
      memory: The bytes that JAX may use on each device with no variable raised, if known.
      n_params: The number of weights.
      candidates: For each setting: `.options`, `.code`, `.environment`, `.recipe`, `.peak` and its
        `.parts`, `.memory`, `.host`, `.disk`, `.traffic`, `.fits`, `.source`, `.note`, and the
        `.longest` sequence that fits.
      note: What the figures come from.
      host_memory: The bytes of host memory for each device, as given or assumed.
      advice: What else would work, if the device alone cannot hold the model.
    """

    target: str
    mesh: dict[str, int]
    memory: int | None
    n_params: int
    candidates: list[Candidate]
    note: str
    host_memory: int = 0
    advice: str = ""

    @property
    def recommended(self) -> Candidate | None:
        """The candidate with the least traffic that fits, or None.

        The disk comes last, and a larger share of a GPU is taken only to offload less. Of several
        axes the slowest counts first. Offloaded bytes count as sent and fetched. Within 1%, the
        earlier candidate wins.
        """
        fitting, slowest = [c for c in self.candidates if c.fits], next(iter(self.mesh))
        usual = [(c.disk, c.host) for c in fitting if c.memory == self.memory]
        for cost in (
            lambda c: c.disk,
            lambda c: c.memory != self.memory and any(x <= (c.disk, c.host) for x in usual),
            lambda c: c.traffic[slowest] * (len(self.mesh) > 1),
            lambda c: sum(c.traffic.values()) + 2 * c.host,
        ):
            least = min(map(cost, fitting), default=0)
            fitting = [c for c in fitting if cost(c) <= 1.01 * least]
        return next(iter(fitting), None)

    @property
    def _fits_without_offload(self) -> bool:
        return any(c.fits and not c.options.get("offload") for c in self.candidates)

    def to_dict(self) -> dict[str, Any]:
        def plain(c: Candidate) -> dict[str, Any]:
            options = {name: recipes.plain(name, value) for name, value in c.options.items()}
            return vars(c) | {"options": options, "peak": c.peak}

        best = self.recommended
        return vars(self) | {
            "candidates": list(map(plain, self.candidates)),
            "recommended": plain(best) if best else None,
        }

    def _table(self, best: Candidate | None) -> Table:
        each, candidates = f", {size(self.memory)} each" if self.memory else "", self.candidates
        columns = {
            "setting": ("<", ["* " * (c is best) + c.name for c in candidates]),
            "memory": (">", [size(c.peak) for c in candidates]),
            "on host": (">", [size(c.host) if c.host else "" for c in candidates]),
            "on disk": (">", [size(c.disk) if c.disk else "" for c in candidates]),
            **{f"sent: {a}": (">", [size(c.traffic[a]) for c in candidates]) for a in self.mesh},
            "fits": ("<", list(map(self._verdict, candidates))),
            "from": ("<", [c.source for c in candidates]),
            "longest row": (
                ">",
                ["" if c.longest is None else f"{c.longest:,}" for c in candidates],
            ),
        }
        columns = {name: x for name, x in columns.items() if set(x[1]) - {"", "0 B"}}
        aligns, cells = zip(*columns.values(), strict=True)
        title = f"{self.n_params:,} weights on {self.target}{each}. Sizes are for one device."
        return Table(title, list(columns), "".join(aligns), list(zip(*cells, strict=True)))

    def _verdict(self, c: Candidate) -> str:
        if c.fits is None or c.memory is None:
            return "?"
        if c.fits:
            return "yes" if c.memory == self.memory else f"in {size(c.memory)}"
        return "no: host" if c.peak <= c.memory and c.host > self.host_memory else "no"

    def _sections(self) -> list[Table | str]:
        best = self.recommended
        sections: list[Table | str] = [self._table(best), self.note]
        sections += [f"{c.name}: {c.note}" for c in self.candidates if c.note]
        if self.memory is None:
            return [*sections, "Name a target or a device's memory to learn what fits."]
        if best is None:
            more = "more devices, fewer or shorter rows, more micro-batches, or a smaller optimizer"
            return [*sections, f"Nothing fits. {self.advice} Try {more}.".replace("  ", " ")]
        sections += [self.advice] * bool(self.advice)
        lead = " ".join([*self._needs(best), "The least traffic that fits (*):"])
        return [*sections, lead, textwrap.indent(best.recipe, "  ")]

    def _needs(self, best: Candidate) -> Sequence[str]:
        needs = []
        if best.source == "formula" and best.memory:
            needs.append(
                f"The setting below leaves {size(best.memory - best.peak)} for activations."
            )
        if best.host:
            needs.append(f"It needs {size(best.host)} of host memory for each device.")
            needs.append('With less, use offload="disk".' * bool(best.options.get("offload")))
        if best.disk:
            needs.append(
                f"It needs {size(best.disk)} of a fast local disk for each device, since "
                f"{size(self.host_memory)} of host memory is too little."
                if any(self._verdict(c) == "no: host" for c in self.candidates)
                else f"It needs {size(best.disk)} of a fast local disk for each device."
            )
        return list(filter(None, needs))

    def _bars(self) -> tuple[dict[str, dict[str, int]], int | None]:
        return {c.name: c.parts for c in self.candidates}, self.memory


def of(target: Target, n_params: float, candidates: list[Candidate], note: str) -> Plan:
    if target.share is not None:
        note += f" JAX takes {target.share:.0%} of each GPU."
        if any(c.memory != target.memory for c in candidates):
            note += " A size under `fits` is for a larger share, which the recipe then sets."
    elif not target.platform and target.memory:
        note += (
            " On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION and XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB limit "
            "what JAX may use. Name a target to have those counted."
        )
    return Plan(
        target.name,
        target.sizes,
        target.memory,
        int(n_params),
        candidates,
        note,
        target.host_memory,
    )
