"""The settings to try, and what the formula says of each."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from zero_jax._core.hosts import HOST_AXES
from zero_jax._core.mesh import as_names
from zero_jax._planning import formula, recipes
from zero_jax._planning.recipes import Loop, Options
from zero_jax._planning.targets import Target

ON_DISK: Options = {"stage": 3, "offload": "disk", "offload_dir": "offload"}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One setting on the target. Sizes are bytes on each device.

    Attributes:
      name: The setting in a few words.
      options: The keyword arguments for `Zero`, but for the mesh.
      code: The same as a `Zero` to paste.
      environment: The variables to set before JAX starts, which the figures count on.
      recipe: Code that sets those, makes the `Zero` and takes a step.
      parts: What the peak is made of.
      memory: What JAX may use of a device in that environment, if it is known.
      host: What is offloaded to host memory.
      disk: What is offloaded to files.
      traffic: For each mesh axis, what a device sends in a step.
      fits: Whether the peak fits `memory` and `host` the host's, or None if that is unknown.
      source: "compiler", or "formula", which leaves out activations.
      note: Anything else to know about these figures.
      longest: An estimate of the most tokens in a row that fit, to within a fifth, if it is known.
    """

    name: str
    options: dict[str, Any]
    code: str
    environment: dict[str, str]
    recipe: str
    parts: dict[str, int]
    memory: int | None
    host: int
    disk: int
    traffic: dict[str, int]
    fits: bool | None
    source: str
    note: str = ""
    longest: int | None = None

    @property
    def peak(self) -> int:
        """The sum of `parts`."""
        return sum(self.parts.values())


class Figures(NamedTuple):
    """What a setting takes. `is_refused` is the compiler's word, and the rest a `Candidate`'s."""

    parts: dict[str, int]
    host: int
    disk: int
    traffic: dict[str, int]
    source: str = "formula"
    note: str = ""
    is_refused: bool = False

    def exceed(self, target: Target) -> bool:
        peak = sum(self.parts.values())
        return self.is_refused or (target.memory is not None and peak > target.memory)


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
        options = {"stage": asked["stage"], "shard_axes": shard_axes, **asked}
        options |= {name: value for name, value in unnamed.items() if name not in asked}
        for option in ("shard_axes", "replica_axes", "secondary_axes"):
            if unknown := set(as_names(options.get(option))) - set(sizes):
                raise ValueError(
                    f"{option} names {min(unknown)!r}, but the mesh has the axes {tuple(sizes)}. "
                    "Use those, or pass mesh_shape."
                )
        rest = {name: x for name, x in asked.items() if name not in ("stage", "offload_dir")}
        return cls(
            ", ".join([f"stage {asked['stage']}", *recipes.keywords(rest)]),
            {k: v for k, v in options.items() if (k, v) != ("shard_axes", "data")},
        )

    def figures(self, model: formula.Model, target: Target, microbatches: int) -> Figures:
        found = formula.on_mesh(model, target.sizes, self.options, microbatches)
        return Figures(found._parts, found.host, found.disk, found.traffic)

    def candidate(self, figures: Figures, target: Target, loop: Loop) -> Candidate:
        code, environment = (
            recipes.zero_code(self.options, target),
            target.environment(figures.host),
        )
        too_large = figures.exceed(target) or figures.host > target.host_memory
        return Candidate(
            self.name,
            self.options,
            code,
            environment,
            recipes.recipe(environment, code, loop),
            memory=target.memory,
            fits=None if target.memory is None else not too_large,
            **{name: x for name, x in figures._asdict().items() if name != "is_refused"},
        )

    def by_formula(self, model: formula.Model, target: Target, loop: Loop) -> Candidate:
        figures = self.figures(model, target, loop.step.get("microbatches", 1))
        if figures.exceed(target) and target.raised and not figures.exceed(target.raised):
            target = target.raised
        return self.candidate(figures, target, loop)


def usual_settings(sizes: Mapping[str, int]) -> list[Options]:
    """The settings that compute what a single device would, simplest first."""
    settings: list[Options] = [{"stage": stage} for stage in range(4)]
    if max(sizes.values()) == 1:
        settings = settings[:1]
    elif tuple(sizes)[:2] == HOST_AXES:
        settings += [{"stage": 3, "replica_axes": "host"}, {"stage": 3, "secondary_axes": "device"}]
    return [
        *settings,
        {"stage": 3, "offload": "optimizer"},
        {"stage": 3, "offload": "all"},
        ON_DISK,
    ]
