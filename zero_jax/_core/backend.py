"""What differs between the compilers and interconnects of CPUs, GPUs and TPUs.

These facts change the program that a platform gets, and never its result.
"""

import dataclasses

from jax.sharding import Mesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """The facts about one platform. The defaults suit an accelerator of which nothing is known.

    Attributes:
      bucket_bytes: Up to what size collectives are merged. That may cost two copies, and saves a
        latency: tens of microseconds between accelerators, and milliseconds between CPU processes.
      async_collectives: Whether computation goes on during a collective.
      widens_narrow_types: Whether XLA stores and sends half precision and booleans as float32.
      repacks_cheaply: Whether viewing an array as rows or as bytes is nearly free. A TPU would
        retile it.
      combines_collectives: Whether XLA merges independent collectives of one kind, all-to-alls
        excepted. A bucket then needs no buffer, but all of its arrays are needed at once.
      gathers_along_first_dim: Whether an all-gather along any other dimension takes a transposed
        copy, which XLA then keeps of a whole stack of layers and of its state.
      overlaps_matmul_reductions: Whether the partitioner, left to reduce a matmul's gradient,
        passes partial sums around a ring while it multiplies. A reduce-scatter would block.
      fuses_again: Whether XLA computes an elementwise result anew in each reader, as in the
        backward pass, rather than store it.
      fuses_by_priority: Whether XLA weighs fusing a value into all of its readers anew whenever one
        of them changes.
      schedules_by_barriers: Whether an optimization barrier still holds when XLA orders a program.
      hashes_in_a_loop: Whether random bits come from a loop over whole arrays, and not a fusion.
      sums_in_two_kernels: Whether the sum of a large array takes a second kernel, which that of
        each of its rows does not.
      transposes_stacks: Whether XLA may lay out what a loop saves in one way for the forward pass
        and in another for the backward pass, with a copy of all layers' in between.
      separate_host_memory: Whether host memory is apart from the device's, so that moving an
        array there frees any.
      barriers_span_memories: Whether one barrier may hold both host and device arrays.
      replicates_kernels: Whether a kernel outside `shard_map` runs, on whole arrays on each device.
    """

    bucket_bytes: int = 2 * 2**20
    async_collectives: bool = True
    widens_narrow_types: bool = False
    repacks_cheaply: bool = False
    combines_collectives: bool = False
    gathers_along_first_dim: bool = False
    overlaps_matmul_reductions: bool = False
    fuses_again: bool = True
    fuses_by_priority: bool = False
    schedules_by_barriers: bool = True
    hashes_in_a_loop: bool = False
    sums_in_two_kernels: bool = False
    transposes_stacks: bool = False
    separate_host_memory: bool = True
    barriers_span_memories: bool = True
    replicates_kernels: bool = False


BACKENDS = {
    "cpu": Backend(
        bucket_bytes=32 * 2**20,
        async_collectives=False,
        widens_narrow_types=True,
        repacks_cheaply=True,
        fuses_again=False,
        schedules_by_barriers=False,
        hashes_in_a_loop=True,
        separate_host_memory=False,
    ),
    "gpu": Backend(
        bucket_bytes=24 * 2**20,  # XLA combines up to 30 MiB.
        combines_collectives=True,
        gathers_along_first_dim=True,
        fuses_by_priority=True,
        sums_in_two_kernels=True,
        transposes_stacks=True,
        replicates_kernels=True,
    ),
    "tpu": Backend(overlaps_matmul_reductions=True, barriers_span_memories=False),
}


def backend_of(mesh: Mesh) -> Backend:
    return BACKENDS.get(mesh.devices.flat[0].platform, Backend())
