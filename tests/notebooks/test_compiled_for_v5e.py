"""What the notebooks would run on v5e chips, at full size: compiled, and not run.

It needs the `tpu` extra and no TPU. Pass `-rP` to see the figures.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import FINETUNE, PLUS_PLUS
from compiling import define_smollm2, on_chips, usual_compiler  # noqa: F401

import zero_jax
from zero_jax._planning import targets

pytestmark = pytest.mark.skipif(
    bool(targets.named("v5e-8").missing_compiler),
    reason="not compiled for v5e: the `tpu` extra is not installed",
)


@pytest.mark.parametrize(
    ("chips", "default", "size"), [(8, "1.7B", "1.7B"), (1, "360M", "360M"), (1, "360M", "1.7B")]
)
def test_finetune_fits(chips, default, size):
    cells, names = on_chips(FINETUNE, f"v5e-{chips}")
    exec(cells["choices"], names)
    assert default in names["MODEL"]
    define_smollm2(size, cells, names)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zero_jax, "plan", functools.partial(zero_jax.plan, target=f"v5e-{chips}"))
        patch.setattr(names["plt"], "show", names["plt"].close)
        exec(cells["plan"], names)
    plain, ours = names["plan"].candidates
    assert plain.fits == (size != "1.7B")
    assert ours.fits and ours.source == "compiler" and "fell back" not in ours.note

    # The step is not the only program that has to fit.
    zero = zero_jax.Zero(mesh=jax.sharding.Mesh(names["devices"], ("data",)), **names["setting"])
    names.update(zero=zero, tx=zero.optimizer(names["optimizer"]))
    exec(cells["functions"], names)
    params = zero.shard(names["shapes"], jnp.bfloat16)
    state = zero.shard(jax.eval_shape(names["tx"].init, params))
    init = jax.jit(names["tx"].init, out_shardings=jax.tree.map(lambda x: x.sharding, state))

    def tokens(*shape):
        return zero.shard_batch(jax.ShapeDtypeStruct(shape, jnp.int32))

    for name, fn, args in [
        ("init", init, ()),
        ("evaluate", names["evaluate"], (tokens(names["ROWS"], names["CONTEXT"] + 1),)),
        ("next_token", names["next_token"], (tokens(chips, 6 + names["NEW_TOKENS"]), 5)),
    ]:
        memory = fn.lower(params, *args).compile().memory_analysis()
        print(f"{name}: temporaries of {memory.temp_size_in_bytes / 2**30:.2f} GiB")
        held = ours.parts["params"] + ours.parts["optimizer"]
        assert held + memory.temp_size_in_bytes < names["plan"].memory


def test_zero_plus_plus_saves_traffic():
    cells, names = on_chips(PLUS_PLUS, "v5e-8")
    names["rng"] = np.random.default_rng(0)
    exec(cells["model"], names)
    batch = jax.ShapeDtypeStruct(names["batches"].shape[1:], names["batches"].dtype)
    shapes = jax.eval_shape(names["Model"]().init, jax.random.key(0), names["batches"][0, :, :-1])
    between = []
    for name, zero in names["zeros"].items():
        tx, step = names["make_step"](zero)
        params = zero.shard(shapes, jnp.bfloat16)
        args = params, zero.shard(jax.eval_shape(tx.init, params)), zero.shard_batch(batch)
        between.append(zero_jax.report(zero, step, *args, strict=True).traffic["host"])
        print(f"{name}: {between[-1]:,} bytes between hosts")
    assert between[0] > 3 * between[-1]


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_kernels_and_ring_compile(format):
    cells, names = on_chips(PLUS_PLUS, "v5e-8")
    exec(cells["kernels"] + "\n" + cells["ring"], names)
    assert names["can_run"]("tpu_ring", names["chips"][0])

    def has_kernel(fn, devices, *shape):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P("data"))
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
        return "tpu_custom_call" in fn.lower(x).compile().as_text()

    one, chips = names["one"], names["chips"]
    round_trip = functools.partial(names["round_trip"], format=format, implementation="tpu")
    for shape in [(1024, 256), (8192, 8192)]:
        assert has_kernel(names["on"](one, round_trip), one, *shape)
    for name in ("reference", "tpu", "tpu_ring"):
        gather = names["gather"](chips, format, implementation=name)
        for shape in [(1024, 128), (8192, 8192)]:
            assert has_kernel(gather, chips, *shape) == (name != "reference")
