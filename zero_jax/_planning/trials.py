"""Compiles a job with one setting, and sees whether it fits."""

import dataclasses
import functools
import re
from typing import Any

import jax
from jax.sharding import Mesh

import pallas_kernels
from zero_jax._core.backend import BACKENDS, Backend
from zero_jax._grad.budget import DeviceMemory
from zero_jax._planning import formula
from zero_jax._planning.candidates import Candidate, Figures, Setting
from zero_jax._planning.jobs import Job
from zero_jax._planning.lengths import given_length, longest_sequence
from zero_jax._planning.reports import Report, report
from zero_jax._planning.targets import Target
from zero_jax._zero import Zero

_OUT_OF_MEMORY = re.compile(r"(Used |temporaries \()([\d.]+)([KMGT])")


@dataclasses.dataclass
class Trial:
    """What all the settings of a plan share. `is_limited` is whether "auto" sets a budget."""

    job: Job
    mesh: Mesh
    is_limited: bool
    compiler_options: dict[str, Any] | None

    def __post_init__(self) -> None:
        self._report = functools.cache(self._compile)
        self._longest = functools.cache(functools.partial(longest_sequence, self.job))

    def zero(self, setting: Setting, target: Target) -> Zero:
        options = dict(setting.options)
        if target.missing_compiler and "kernels" in options:  # The mesh is only a stand-in.
            pallas_kernels.check_implementation(options.pop("kernels"), target)
        if options.get("activation_memory", "auto") == "auto" and self.is_limited and target.memory:
            options["activation_memory"] = DeviceMemory(target.memory)
        return Zero(mesh=self.mesh, **options)

    def candidate(self, setting: Setting, model: formula.Model, target: Target) -> Candidate:
        """Takes a larger share of a GPU if the setting fits only with that."""
        estimate = setting.figures(model, target, self.job.microbatches)
        figures = self._figures(setting, estimate, target)
        if figures.exceed(target) and (raised := target.raised):
            more = self._figures(setting, estimate, raised)  # "auto" makes it another program.
            if not more.exceed(raised):
                figures, target = more, raised
        found = setting.candidate(figures, target, self.job.loop)
        if not _state_fits(estimate, target):
            return found
        backend = BACKENDS.get(target.platform, Backend())
        longest = self._longest(_in_memory(self.zero(setting, target)), backend)
        if longest is not None and found.fits and found.source == "compiler":
            # The compiler outranks an estimate.
            longest = max(longest, given_length(self.job) or 0)
        return dataclasses.replace(found, longest=longest)

    def _compile(self, zero: Zero) -> Report:
        step, args = self.job.step(zero)
        return report(zero, step, *args, compiler_options=self.compiler_options)

    def _figures(self, setting: Setting, estimate: Figures, target: Target) -> Figures:
        """The compiler's, unless it is missing or the arguments alone do not fit."""
        if target.missing_compiler or not _state_fits(estimate, target):
            return estimate
        zero = self.zero(setting, target)
        try:
            found = self._report(_in_memory(zero))
        except jax.errors.JaxRuntimeError as error:
            if "ALG_DOT_BF16" in str(error):
                raise ValueError(
                    f"{target.device_kind} has no bfloat16 matmul, and the model asks for one, as "
                    "`jax.nn.dot_product_attention` does. Compute in float16 or float32."
                ) from error
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return _refused(estimate, str(error))
        weights = sorted({name for fallback in found.fallbacks for name in fallback.weights})
        notes = [f"{', '.join(weights)} fell back from gather at use."] * bool(weights)
        fits = target.memory is not None and found.memory.peak <= target.memory
        notes += [x.changes() if fits or x.fits else x.shortfall() for x in found.activations]
        offloaded = found.memory.host + found.memory.host_temporaries
        if target.platform == "cpu":  # Its compiler has one memory for all temporaries.
            offloaded = max(offloaded, estimate.host + estimate.disk)
        if zero.offload == "disk":
            notes.append("It was compiled with host memory standing for the disk.")
        host, disk = (0, offloaded) if zero.offload == "disk" else (offloaded, 0)
        note = " ".join(filter(None, notes))
        return Figures(found._parts, host, disk, found.traffic, "compiler", note)


def _in_memory(zero: Zero) -> Zero:
    """A step on disk is planned as the same program, with host memory standing for the files."""
    if zero.offload != "disk":
        return zero
    offload = "all" if zero.stage == 3 else "optimizer"
    return dataclasses.replace(zero, offload=offload, offload_dir=None)


def _state_fits(estimate: Figures, target: Target) -> bool:
    held = estimate.parts["params"] + estimate.parts["optimizer"]
    return (target.memory is None or held <= target.memory) and estimate.host <= target.host_memory


def _refused(estimate: Figures, message: str) -> Figures:
    """A TPU's compiler returns no program that does not fit, but says how much it needed."""
    used = _OUT_OF_MEMORY.search(message)
    if not used or "hbm" not in message.lower():
        return estimate._replace(is_refused=True, note=message.partition("\n")[0][:300])
    needed = round(float(used[2]) * 1024 ** (1 + "KMGT".index(used[3])))
    parts = {name: estimate.parts[name] for name in ("params", "optimizer")}
    parts["temporaries"] = needed - (sum(parts.values()) if used[1] == "Used " else 0)
    note = "The compiler ran out of memory, so the traffic is the formula's."
    return estimate._replace(parts=parts, is_refused=True, source="compiler", note=note)
