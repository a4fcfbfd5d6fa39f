"""Judges whether gradients that another program has made have the loss scale.

An array does not say what it was computed from. There are three signs to go by: the backward passes
that its params have had, the line that made it, and its size.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zero_jax._core.memory import to_device
from zero_jax._optim import origins
from zero_jax._optim.backward_passes import History, Pass, Shapes, Status

# A compiled update that is in doubt is traced again at each call, which cannot go on for ever.
_MOST_WARM_UPS = 4
# From one step to the next, no training shrinks its gradients by so much.
_DROP = 256


class Given(NamedTuple):
    """What an update runs on, or is about to once it has been traced.

    Attributes:
      arrays: The gradients, or what the update's trace makes them of.
      scale: The loss scale, as an array or a number.
      last_norm: That of the step before, without the scale.
    """

    arrays: list[Any]
    params: list[Any]
    scale: Any
    last_norm: Any
    is_compiled: bool

    @property
    def sites(self) -> set[origins.Site | None]:
        return set(map(origins.site_of, self.arrays))

    @property
    def is_from_eager_grad(self) -> bool:
        return any(map(origins.is_from_eager_grad, self.arrays))

    def are_constant(self) -> bool:
        return all(_measure(x, lambda x: x.max() - x.min()) == 0 for x in self.arrays if np.size(x))

    def have_dropped(self) -> bool:
        squares = (x.size * _measure(x, lambda x: jnp.mean(x**2)) for x in self.arrays if x.size)
        expected = peak([self.last_norm]) * peak([self.scale])
        return math.sqrt(sum(squares)) * _DROP < expected < math.inf


class Judge:
    """Keeps the evidence of one optimizer."""

    def __init__(self, history: History, is_dynamic: bool):
        self._history, self._is_dynamic = history, is_dynamic
        self._accepted: set[origins.Site | None] = set()  # The lines that made real gradients.
        self._warm_ups = 0

    def refuses(self, shapes: Shapes, given: Given) -> bool:
        sites, is_eager = given.sites, given.is_from_eager_grad
        scaled, lacking = self._history.of(shapes, sites)
        lacking = [x for x in lacking if x.status is not Status.ASIDE or x.site in sites]
        if not lacking and sites <= self._accepted:
            return False
        announced = {x.site for x in scaled + lacking}
        if not is_eager and not sites & announced and given.are_constant():
            return self._is_one_warm_up_too_many(lacking, given)
        # JAX announces nothing of an eager pass whose operations it had all compiled before.
        if is_eager and not sites <= announced | self._accepted and given.have_dropped():
            return True
        is_doubted = any(x.took_scale is False for x in scaled)
        if is_eager:  # The earlier passes that are known are all compiled ones.
            scaled, lacking = (
                [x for x in xs if x.status is not Status.EARLIER] for xs in (scaled, lacking)
            )
        elif is_doubted or (self._is_dynamic and not self._history.has_read_scale):
            scaled = [x for x in scaled if x.took_scale]
        if scaled:
            is_refused = _refuses_beside_scaled_passes(scaled, lacking, given)
        elif 0 < peak(given.arrays) < math.inf:
            is_refused = self._refuses_without_scaled_passes(lacking, given, is_doubted)
        else:
            return self._is_one_warm_up_too_many(lacking, given)
        if not is_refused:
            self._accepted |= sites
            self._warm_ups = 0
            for x in lacking:
                x.status = Status.ASIDE if x.status is Status.REPORTED else x.status
        return is_refused

    def doubts(self, shapes: Shapes, can_look: bool) -> bool:
        """Whether to stop a compiled update. Another trace of it `can_look` at its gradients."""
        scaled, lacking = self._history.of(shapes)
        if not scaled and not self._accepted:
            return bool(lacking)
        pending = [x for x in lacking if x.status in (Status.NEW, Status.REPORTED)]
        return any(can_look or x.is_float16 for x in pending)

    def _is_one_warm_up_too_many(self, lacking: list[Pass], given: Given) -> bool:
        """Notes gradients that tell nothing: constants, or those of a step that is skipped."""
        self._warm_ups += given.is_compiled and bool(lacking)
        if self._warm_ups <= _MOST_WARM_UPS:
            return False
        for x in lacking:
            x.status = Status.EXCUSED if x.status is Status.EARLIER else x.status
        return any(x.status is not Status.EXCUSED for x in lacking)

    def _refuses_without_scaled_passes(
        self, lacking: list[Pass], given: Given, is_doubted: bool
    ) -> bool:
        is_unread, sites = not self._history.has_read_scale, given.sites
        makers = [x for x in lacking if x.site in sites]
        is_direct = all(map(origins.is_from_users_program, given.arrays))
        if (is_unread or is_direct) and any(x.program for x in makers):
            return True
        is_suspect, bound = bool(makers) or (is_doubted and not self._accepted), 1.0
        is_first = is_unread and not self._accepted
        if given.is_from_eager_grad:
            is_suspect |= is_first
        else:
            is_suspect |= any(self._may_be_edited_from(x, given) for x in lacking)
            is_suspect |= is_first and any(map(origins.is_from_users_program, given.arrays))
            bound = max((x.peak for x in lacking), default=0) or 1
        # An array may have held the scale, or it was applied afterwards, so they must be small too.
        if is_suspect and peak(given.arrays) < bound * math.sqrt(peak([given.scale])):
            return True
        for x in lacking:
            x.status = Status.EXCUSED  # Or a run could be refused once its gradients had shrunk.
        return False

    def _may_be_edited_from(self, lacking: Pass, given: Given) -> bool:
        if lacking.status is Status.EARLIER:
            return not self._accepted and any(map(origins.is_computed, given.arrays))
        # An eager loss that has been mended runs compiled operations, and so goes unannounced.
        is_mended = lacking.status is Status.REPORTED and self._history.has_read_scale
        return bool(lacking.program) or not is_mended


def _refuses_beside_scaled_passes(scaled: list[Pass], lacking: list[Pass], given: Given) -> bool:
    """A pass without the scale may serve another end, but not if it can have a share in these."""
    new, sites = [x for x in lacking if x.status is Status.NEW], given.sites
    for x in new:
        x.took_params |= x.may_have_taken(given.params)
    is_from_scaled = sites <= {x.site for x in scaled}
    # One line may run both kinds, as in a loop over losses.
    if any(x.site in sites for x in lacking) and (not is_from_scaled or given.have_dropped()):
        return True
    suspects = [x for x in new if x.took_params]
    if suspects and not (is_from_scaled or all(map(origins.is_from_users_program, given.arrays))):
        return True
    # A compiled update will not see what it is given later, and in float16 that pass underflows.
    if given.is_compiled and any(x.is_float16 and x.can_run_again() for x in suspects):
        return True
    for x in new:
        x.status = Status.ASIDE
    return False


def peak(arrays: list[Any]) -> float:
    """The largest magnitude of any element."""
    return float(
        np.max([_measure(x, lambda x: jnp.abs(x).max(initial=0)) for x in arrays], initial=0)
    )


def _measure(array: Any, measure: Callable[[jax.Array], jax.Array]) -> float:
    # An optimizer may be traced, as by `cond`, on gradients that it closes over.
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        parts = (jnp.real(to_device(x)).astype(jnp.float32) for x in _local_parts(array))
        return float(np.max([measure(x) for x in parts]))


def _local_parts(array: Any) -> Iterator[Any]:
    """Another process may have no cause to look, and a collective would wait for it."""
    is_whole = getattr(array, "is_fully_addressable", True)
    return iter([array]) if is_whole else (x.data for x in array.addressable_shards)
