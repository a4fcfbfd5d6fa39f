"""`Plan`: candidate settings side by side, and the one to use."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from zero_jax._core.hosts import HOST_AXES
from zero_jax._core.mesh import as_names
from zero_jax._core.units import size
from zero_jax._planning import formula
from zero_jax._planning.display import Result, Table
from zero_jax._planning.targets import GPUS, Target

Options = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One setting on the target. Sizes are bytes on each device.

    Attributes:
      name: The setting in a few words.
      options: The keyword arguments for `Zero`, but for the mesh.
      code: The same as a `Zero` to paste.
      parts: What the peak is made of.
      host: What is offloaded.
      traffic: For each mesh axis, what a device sends in a step.
      fits: Whether the peak fits a device's memory, or None if that is unknown.
      source: "compiler", or "formula", which leaves out activations.
      note: Anything else to know about these figures.
      longest: An estimate of the most tokens in a row that fit, to within a fifth, if it is known.
    """

    name: str
    options: dict[str, Any]
    code: str
    parts: dict[str, int]
    host: int
    traffic: dict[str, int]
    fits: bool | None
    source: str
    note: str = ""
    longest: int | None = None

    @property
    def peak(self) -> int:
        """The sum of `parts`."""
        return sum(self.parts.values())


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Result):
    """Whether each setting fits some hardware.

    Attributes:
      target: The hardware's name.
      mesh: The size of each mesh axis, slowest first.
      memory: The bytes on each device, if known.
      n_params: The number of weights.
      candidates: For each setting: `.options`, `.code`, `.peak` and its `.parts`, `.host`,
        `.traffic`, `.fits`, `.source`, `.note`, and the `.longest` sequence that fits.
      note: What the figures come from.
    """

    target: str
    mesh: dict[str, int]
    memory: int | None
    n_params: int
    candidates: list[Candidate]
    note: str

    @property
    def recommended(self) -> Candidate | None:
        """The candidate with the least traffic that fits, or None.

        Of several axes the slowest counts first. Offloaded bytes count as sent and fetched. Within
        1%, the earlier candidate wins.
        """
        fitting, slowest = [c for c in self.candidates if c.fits], next(iter(self.mesh))
        for cost in (
            lambda c: c.traffic[slowest] * (len(self.mesh) > 1),
            lambda c: sum(c.traffic.values()) + 2 * c.host,
        ):
            least = min(map(cost, fitting), default=0)
            fitting = [c for c in fitting if cost(c) <= 1.01 * least]
        return next(iter(fitting), None)

    def to_dict(self) -> dict[str, Any]:
        def plain(c: Candidate) -> dict[str, Any]:
            options = {name: _plain(name, value) for name, value in c.options.items()}
            return vars(c) | {"options": options, "peak": c.peak}

        best = self.recommended
        return vars(self) | {
            "candidates": list(map(plain, self.candidates)),
            "recommended": plain(best) if best else None,
        }

    def _sections(self) -> list[Table | str]:
        best, verdicts = self.recommended, {True: "yes", False: "no", None: "?"}
        has_lengths = any(c.longest is not None for c in self.candidates)
        rows = [
            (
                "* " * (c is best) + c.name,
                size(c.peak),
                size(c.host) if c.host else "",
                *(size(c.traffic[axis]) for axis in self.mesh),
                verdicts[c.fits],
                c.source,
                *["" if c.longest is None else f"{c.longest:,}"] * has_lengths,
            )
            for c in self.candidates
        ]
        header = (
            "setting",
            "memory",
            "on host",
            *(f"sent: {a}" for a in self.mesh),
            "fits",
            "from",
            *["longest row"] * has_lengths,
        )
        each = f", {size(self.memory)} each" if self.memory else ""
        title = f"{self.n_params:,} weights on {self.target}{each}. Sizes are for one device."
        sections: list[Table | str] = [
            Table(title, header, f"<>>{'>' * len(self.mesh)}<<{'>' * has_lengths}", rows)
        ]
        sections += [self.note, *(f"{c.name}: {c.note}" for c in self.candidates if c.note)]
        if best:
            return [*sections, "The least traffic that fits (*):", f"  zero = {best.code}"]
        if self.memory is None:
            return [*sections, "Name a target or a device's memory to learn what fits."]
        advice = (
            "Try more devices, fewer or shorter rows, more micro-batches, or a smaller optimizer."
        )
        return [*sections, f"Nothing fits. {advice}"]

    def _bars(self) -> tuple[dict[str, dict[str, int]], int | None]:
        return {c.name: c.parts for c in self.candidates}, self.memory


def usual_settings(sizes: Mapping[str, int]) -> list[Options]:
    """The settings that compute what a single device would, simplest first."""
    settings: list[Options] = [{"stage": stage} for stage in range(4)]
    if max(sizes.values()) == 1:
        settings = settings[:1]
    elif tuple(sizes)[:2] == HOST_AXES:
        settings += [{"stage": 3, "replica_axes": "host"}, {"stage": 3, "secondary_axes": "device"}]
    return [*settings, {"stage": 3, "offload": "optimizer"}, {"stage": 3, "offload": "all"}]


class Setting(NamedTuple):
    """The keyword arguments of a `Zero` on some mesh, and a name for those that were asked for."""

    name: str
    options: dict[str, Any]

    @classmethod
    def of(cls, asked: Options, sizes: Mapping[str, int], **unnamed: Any) -> "Setting":
        """Shards over every axis that has no other job, but for one named "model"."""
        taken = (*as_names(asked.get("replica_axes")), "model")
        free = tuple(axis for axis in sizes if axis not in taken)
        shard_axes = free[0] if len(free) == 1 else free
        options = {"stage": asked["stage"], "shard_axes": shard_axes, **asked, **unnamed}
        for option in ("shard_axes", "replica_axes", "secondary_axes"):
            if unknown := set(as_names(options.get(option))) - set(sizes):
                raise ValueError(
                    f"{option} names {min(unknown)!r}, but the mesh has the axes {tuple(sizes)}. "
                    "Use those, or pass mesh_shape."
                )
        rest = _keywords({name: value for name, value in asked.items() if name != "stage"})
        return cls(
            ", ".join([f"stage {asked['stage']}", *rest]),
            {k: v for k, v in options.items() if (k, v) != ("shard_axes", "data")},
        )


def by_formula(
    model: formula.Model, target: Target, setting: Setting, microbatches: int
) -> Candidate:
    found = formula.on_mesh(model, target.sizes, setting.options, microbatches)
    return Candidate(
        setting.name,
        setting.options,
        _code(setting.options, target),
        found._parts,
        found.host,
        found.traffic,
        None if target.memory is None else found.total <= target.memory,
        "formula",
    )


def of(target: Target, n_params: float, candidates: list[Candidate], note: str) -> Plan:
    if target.chip in GPUS:
        note += " JAX takes 75% of a GPU's memory unless XLA_PYTHON_CLIENT_MEM_FRACTION says more."
    return Plan(target.name, target.sizes, target.memory, int(n_params), candidates, note)


def _code(options: Options, target: Target) -> str:
    arguments = _keywords(options)
    if mesh := target.mesh_code:
        arguments.insert(1, f"mesh={mesh}")
    return f"zero_jax.Zero({', '.join(arguments)})"


def _keywords(options: Options) -> list[str]:
    def spelled(name: str, value: Any) -> str:
        is_rule = callable(value) and name != "reduce_dtype"
        return _plain(name, value) if is_rule else _quoted(_plain(name, value))

    return [f"{name}={spelled(name, value)}" for name, value in options.items()]


def _plain(name: str, value: Any) -> Any:
    if name == "reduce_dtype":
        return jnp.dtype(value).name
    if callable(value):
        own = getattr(value, "__name__", "")
        return own if own.isidentifier() else name
    return value.item() if hasattr(value, "item") else value


def _quoted(value: str | Sequence[str]) -> str:
    return repr(value).replace("'", '"')
