"""Buckets for transfers whose results can wait, such as the reductions of gradients."""

from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._jaxpr.rewrite import Region, Writer, variables
from zero_jax._passes.overlap.buckets import Buckets, Stream, operands_of, results_of
from zero_jax._passes.overlap.dependencies import Activations
from zero_jax._sharding.transfers import Kind, is_gather, kind_of


def bucket_reductions(program: ClosedJaxpr, buckets: Buckets) -> ClosedJaxpr:
    """Merges reductions into buckets, each of which travels while the next one is computed."""
    is_pipelined = buckets.axes.backend.combines_collectives and buckets.axes.mesh.size > 1

    def rewrite(body: ClosedJaxpr) -> Region:
        region = _all_of(Kind.REDUCE, body, buckets)
        return _with_last_held(region) if is_pipelined and body is not program else region

    return buckets.in_each_region(program, rewrite)


def bucket_gathers(program: ClosedJaxpr, buckets: Buckets) -> ClosedJaxpr:
    """Merges the gathers of a program that only returns what it gathers."""
    return buckets.in_each_region(program, lambda body: _all_of(Kind.GATHER, body, buckets))


def order_implicit_reductions(program: ClosedJaxpr, buckets: Buckets) -> ClosedJaxpr:
    """Runs the partitioner's reductions one by one, or it would keep all of their operands."""
    return buckets.in_each_region(program, lambda body: _one_by_one(Region.of(body), buckets))


def _all_of(kind: Kind, body: ClosedJaxpr, buckets: Buckets) -> Region:
    region = Region.of(body)
    for small in (False, True):
        region = _in_buckets(region, buckets.stream(region, kind, small), buckets)
    return region


def _with_last_held(region: Region) -> Region:
    """XLA would move a loop's last reduction into the next iteration, and peel off a layer."""
    last = [eqn for eqn in region.eqns if kind_of(eqn) is Kind.REDUCE][-1:]
    writer = Writer()
    for eqn in region.eqns:
        writer.add(eqn)
        if eqn in last:
            writer.join(eqn.outvars, [], eqn)
    return writer.region(region.results)


def _in_buckets(region: Region, stream: Stream, buckets: Buckets) -> Region:
    """Sends each bucket when it is full, to arrive while the next one is being computed.

    A barrier has it arrive before the next one leaves, and before the backward pass goes on. A
    compiler would otherwise merge a layer's reductions into one, with nothing left to overlap.
    """
    if not stream.transfers:
        return region
    sender, graph = _Sender(buckets), Activations(region)
    successors = dict(zip(stream.transfers, [*stream.transfers[1:], None], strict=True))
    returned = set(variables(region.results))
    for eqn in region.eqns:
        if eqn not in successors:
            if buckets.has_collectives_in(eqn):
                sender.finish(before=graph.latest_operand(eqn), at=eqn)
            # A gather for the next iteration goes first, while the interconnect is idle.
            sender.add(eqn, awaited=is_gather(eqn) and returned.issuperset(eqn.outvars))
            continue
        sender.take(eqn)
        if (following := successors[eqn]) is None:
            sender.send([])
        elif not stream.fits(sender.bucket, following):
            sender.send(graph.newest(eqn))
    sender.finish()
    return sender.writer.region(region.results)


def _one_by_one(region: Region, buckets: Buckets) -> Region:
    implicit = {eqn for eqn in region.eqns if kind_of(eqn) is Kind.IMPLICIT_REDUCE}
    if not implicit:
        return region
    sender, graph = _Sender(buckets), Activations(region)
    for eqn in region.eqns:
        if eqn in implicit:
            sender.finish(graph.newest(eqn), eqn)
        elif buckets.has_collectives_in(eqn):
            sender.finish(graph.latest_operand(eqn), eqn)
        sender.add(eqn, awaited=eqn in implicit)
    sender.finish()
    return sender.writer.region(region.results)


class _Sender:
    """Writes equations in order, but holds back those that read a bucket that has not arrived."""

    def __init__(self, buckets: Buckets):
        self.writer, self._buckets = Writer(), buckets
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

    def send(self, dependencies: list[Var]) -> None:
        writer, operands = self.writer, operands_of(self.bucket)
        if tied := [*self._in_flight, *(var for var in dependencies if var not in self._pending)]:
            operands = writer.join(tied, operands, self.bucket[0])
        writer.replace(results_of(self.bucket), self._buckets.write(writer, self.bucket, operands))
        self._in_flight, self.bucket = results_of(self.bucket), []
        self._release()

    def finish(self, before: Sequence[Var] = (), at: JaxprEqn | None = None) -> None:
        """Sends what is left. A loop `at` waits for it, or unreduced gradients may outlast it."""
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
