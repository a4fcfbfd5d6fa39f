"""Buckets for transfers whose results can wait, such as the sums of gradients."""

from jax.extend.core import JaxprEqn, Var

from zero_jax._schedule.regions import Region, Writer, variables
from zero_jax._schedule.transfers import Merger, Stream, operands_of, results_of, size_of


def in_turn(region: Region, stream: Stream, merger: Merger) -> Region:
    """Sends each bucket when it is full, to arrive while the next one is being computed.

    A barrier has it arrive before the next one leaves. A compiler would otherwise merge all of a
    layer's sums into one at its end, with nothing left to overlap.
    """
    writer, members = Writer(), set(stream.transfers)
    bucket: list[JaxprEqn] = []
    in_flight: list[Var] = []
    # Equations that read a result of the bucket being filled, or of the one in flight, wait.
    pending: set[Var] = set()
    waiting: list[JaxprEqn] = []

    def send() -> None:
        operands = operands_of(bucket)
        if in_flight:
            tied = writer.barrier([*in_flight, *operands], bucket[0])
            writer.replace(variables(map(writer.current, in_flight)), tied[: len(in_flight)])
            operands = [*tied[len(in_flight) :]]
        writer.replace(results_of(bucket), merger.write(writer, bucket, operands))
        in_flight[:] = results_of(bucket)
        bucket.clear()
        release()

    def release() -> None:
        pending.clear()
        pending.update(in_flight)
        held, waiting[:] = list(waiting), []
        for eqn in held:
            place(eqn)

    def place(eqn: JaxprEqn) -> None:
        if pending.isdisjoint(variables(eqn.invars)):
            writer.add(eqn)
        else:
            waiting.append(eqn)
            pending.update(eqn.outvars)

    def finish() -> None:
        if bucket:
            send()
        in_flight.clear()
        release()

    for eqn in region.eqns:
        if eqn not in members:
            place(eqn)
            continue
        if not pending.isdisjoint(variables(eqn.invars)):
            finish()
        elif bucket and sum(map(size_of, [*bucket, eqn])) > stream.capacity:
            send()
        bucket.append(eqn)
        pending.update(eqn.outvars)
    finish()
    return writer.region(region.results)
