"""Buckets for transfers whose results can wait, such as the sums of gradients."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from zero_jax._jaxpr.rewrite import Region, Writer, variables
from zero_jax._jaxpr.subjaxprs import containing
from zero_jax._passes.overlap.buckets import Stream
from zero_jax._passes.overlap.dependencies import Flow
from zero_jax._passes.overlap.transfers import (
    Merger,
    is_gather,
    is_implicit_sum,
    kind_of,
    operands_of,
    results_of,
)


def in_turn(region: Region, stream: Stream, merger: Merger) -> Region:
    """Sends each bucket when it is full, to arrive while the next one is being computed.

    A barrier has it arrive before the next one leaves, and before the backward pass goes on. A
    compiler would otherwise merge a layer's sums into one at its end, with nothing left to overlap.
    """
    if not stream.transfers:
        return region
    sender, flow = _Sender(merger), Flow(region)
    successors = dict(zip(stream.transfers, [*stream.transfers[1:], None], strict=True))
    returned, has_transfers = set(variables(region.results)), containing(kind_of)
    for eqn in region.eqns:
        if eqn not in successors:
            if any(map(has_transfers, jaxprs_in_params(eqn.params))):
                sender.finish(before=flow.latest_operand(eqn), at=eqn)
            # A gather for the next iteration goes ahead of the sums, while the link is idle.
            sender.add(eqn, awaited=is_gather(eqn) and returned.issuperset(eqn.outvars))
            continue
        sender.take(eqn)
        if (following := successors[eqn]) is None:
            sender.send([])
        elif not stream.fits(sender.bucket, following):
            sender.send(flow.newest(eqn))
    sender.finish()
    return sender.writer.region(region.results)


def implicit_in_turn(region: Region, merger: Merger) -> Region:
    """The same for sums that are left to the partitioner, which would keep their operands."""
    if not any(map(is_implicit_sum, region.eqns)):
        return region
    sender, flow, has_transfers = _Sender(merger), Flow(region), containing(kind_of)
    for eqn in region.eqns:
        if is_implicit_sum(eqn):
            sender.finish(flow.newest(eqn), eqn)
        elif any(map(has_transfers, jaxprs_in_params(eqn.params))):
            sender.finish(flow.latest_operand(eqn), eqn)
        sender.add(eqn, awaited=is_implicit_sum(eqn))
    sender.finish()
    return sender.writer.region(region.results)


class _Sender:
    """Writes equations in order, but holds back those that read a bucket that has not arrived."""

    def __init__(self, merger: Merger):
        self.writer, self._merger = Writer(), merger
        self.bucket: list[JaxprEqn] = []
        self._in_flight: list[Var] = []
        self._pending: set[Var] = set()
        self._held: list[JaxprEqn] = []

    def add(self, eqn: JaxprEqn, awaited: bool = False) -> None:
        if self._waits(eqn):
            self._held.append(eqn)
            self._pending.update(eqn.outvars)
        else:
            self.writer.add(eqn)
            if awaited:
                self._in_flight += eqn.outvars
                self._pending.update(eqn.outvars)

    def take(self, transfer: JaxprEqn) -> None:
        if self._waits(transfer):
            self.finish()
        self.bucket.append(transfer)
        self._pending.update(transfer.outvars)

    def send(self, anchor: list[Var]) -> None:
        writer, operands = self.writer, operands_of(self.bucket)
        if tied := [*self._in_flight, *(var for var in anchor if var not in self._pending)]:
            operands = writer.join(tied, operands, self.bucket[0])
        writer.replace(results_of(self.bucket), self._merger.write(writer, self.bucket, operands))
        self._in_flight, self.bucket = results_of(self.bucket), []
        self._release()

    def finish(self, before: Sequence[Var] = (), at: JaxprEqn | None = None) -> None:
        """Sends what is left. A loop `at` waits for it, or whole gradients may outlast the loop."""
        if self.bucket:
            self.send([])
        if at and self._in_flight and before and self._pending.isdisjoint(before):
            self.writer.join([*self._in_flight, *before], [], at)
        self._in_flight = []
        self._release()

    def _waits(self, eqn: JaxprEqn) -> bool:
        return not self._pending.isdisjoint(variables(eqn.invars))

    def _release(self) -> None:
        held, self._held, self._pending = self._held, [], set(self._in_flight)
        for eqn in held:
            self.add(eqn)
