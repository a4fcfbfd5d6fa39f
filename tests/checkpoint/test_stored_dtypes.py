"""Checkpoints and weights hold every dtype that JAX has, in device or host memory."""

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
from helpers import assert_same_bits, layout, mesh, normal
from safetensors.numpy import load_file, save_file
from training import arrays_of

from zero_jax import Padded, Zero, checkpoint, weights

SCALARS = (x for x in vars(jnp).values() if isinstance(x, type(jnp.float32)))
DTYPES = sorted({np.dtype(x) for x in SCALARS}, key=str)
IN_FILES = [x for x in DTYPES if "complex" not in x.name or x == np.complex64]


def values(dtype):
    """Every bit pattern of a dtype of a byte or less, and random ones of the others."""
    if dtype.itemsize > 1:
        return (
            np.random.default_rng(0)
            .integers(256, size=(17, 16 * dtype.itemsize), dtype="u1")
            .view(dtype)
        )
    bits = 1 if dtype == np.bool_ else jax.dtypes.itemsize_bits(dtype)
    return (np.arange(17 * 16) % 2**bits).astype(np.uint8).view(dtype).reshape(17, 16)


def fits_a_device(dtype):
    try:
        return jax.device_put(np.zeros(1, dtype)).dtype == dtype
    except (TypeError, RuntimeError):
        return False


def padded(tree):
    """As `zero.shard` on 8 devices, which runs a program, and XLA has none for some dtypes."""
    rows = jax.NamedSharding(mesh(data=8), jax.P("data"))
    return {
        k: Padded(jax.device_put(np.resize(x, (24, 16)), rows), x.shape) for k, x in tree.items()
    }


def assert_same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        assert actual[name].dtype == x.dtype
        if x.dtype.itemsize > 1:
            assert np.asarray(actual[name]).tobytes() == x.tobytes(), name
        else:
            np.testing.assert_array_equal(np.asarray(actual[name]).astype("f"), x.astype("f"), name)


def test_a_checkpoint_holds_every_dtype(tmp_path):
    host = {x.name: values(x) for x in DTYPES}
    assert {"uint4", "int2", "float8_e4m3", "complex128", "bool"} <= host.keys()
    checkpoint.save(tmp_path / "host", host)
    blank = jax.tree.map(np.zeros_like, host)
    assert_same_values(checkpoint.restore(tmp_path / "host", blank), host)

    host = {name: x for name, x in host.items() if fits_a_device(x.dtype)}
    target = Zero(3, mesh(data=3), pad=True, offload="all")
    checkpoint.save(tmp_path / "sharded", padded(host))
    like = target.shard(jax.eval_shape(lambda: host))
    restored = checkpoint.restore(tmp_path / "sharded", like)
    assert layout(restored) == layout(like)
    checkpoint.save(tmp_path / "padded", restored)
    blank = jax.tree.map(np.zeros_like, host)
    assert_same_values(checkpoint.restore(tmp_path / "padded", blank), host)
    alone = ocp.PyTreeCheckpointer().restore(arrays_of(tmp_path / "padded"))
    assert_same_bits(alone["uint4%bits"], host["uint4"].astype(np.uint8))


def test_scalars_and_numpys_other_dtypes(tmp_path):
    def tree(n):
        return {
            "narrow": [jnp.array(n, jnp.uint4), np.array(n, jnp.float8_e4m3)[()]],
            "integer's gradient": np.zeros((2, 3), jax.dtypes.float0),
            "big-endian": [np.array([n, 2], ">f4"), np.array([n, 2], ">i2")],
            "time": np.array([n], "M8[s]"),
        }

    checkpoint.save(tmp_path, tree(3))
    assert repr(checkpoint.restore(tmp_path, tree(0))) == repr(jax.tree.map(lambda x: x, tree(3)))
    assert checkpoint.restore(tmp_path, {"narrow": [0, 0.0]}, partial=True) == {"narrow": [3, 3.0]}
    with pytest.raises(TypeError, match=r"'record' has dtype .* cannot hold"):
        checkpoint.save(tmp_path / "no", {"record": np.zeros(2, "f4,i4,i4")})


def test_64_bits_are_never_narrowed_on_the_way_to_a_device(tmp_path):
    checkpoint.save(tmp_path, {"n": np.array([2**40])})
    like = jax.ShapeDtypeStruct((1,), np.int64, sharding=Zero(0).shard(0).sharding)
    with pytest.raises(ValueError, match=r"'n' is int64.*jax_enable_x64"):
        checkpoint.restore(tmp_path, {"n": like})
    with jax.enable_x64():
        assert checkpoint.restore(tmp_path, {"n": like})["n"].tolist() == [2**40]


def custom_impl(words):
    def unused(*_):
        raise NotImplementedError

    return jax.extend.random.define_prng_impl(
        key_shape=(words,),
        seed=lambda seed: jnp.arange(words, dtype=jnp.uint32) + seed.astype(jnp.uint32),
        split=unused,
        random_bits=unused,
        fold_in=unused,
    )


def test_keys_of_every_implementation(tmp_path):
    impls = {name: name for name in ("threefry2x32", "rbg", "unsafe_rbg")} | {"own": custom_impl(3)}
    rows = jax.NamedSharding(mesh(data=8), jax.P("data"))

    def keys(first):
        def of(impl):
            many = jax.vmap(lambda seed: jax.random.key(seed, impl=impl))(first + jnp.arange(8))
            offloaded = jax.device_put(many, rows.with_memory_kind("pinned_host"))
            return [many[0], many[:0], jax.device_put(many, rows), offloaded]

        return {name: of(impl) for name, impl in impls.items()}

    checkpoint.save(tmp_path, keys(1))
    restored = checkpoint.restore(tmp_path, keys(20))
    assert_same_bits(*jax.tree.map(jax.random.key_data, (restored, keys(1))))
    describe = lambda x: (x.dtype, x.sharding.memory_kind, x.is_fully_replicated)  # noqa: E731
    assert jax.tree.map(describe, restored) == jax.tree.map(describe, keys(1))
    for name, impl in [("rbg", "unsafe_rbg"), ("own", custom_impl(2))]:
        with pytest.raises(ValueError, match=r"is key<rbg>\[\] in the|another implementation"):
            checkpoint.restore(tmp_path, {name: [jax.random.key(0, impl=impl)]}, partial=True)


@pytest.mark.parametrize("dtype", [None, np.float32])
def test_weights_hold_every_dtype_that_safetensors_can(tmp_path, dtype):
    host = {x.name: values(x) for x in IN_FILES if dtype is None or x.itemsize == 1}
    weights.save(tmp_path / "host", host, dtype=dtype)
    assert_same_values(weights.load(tmp_path / "host", jax.tree.map(np.zeros_like, host)), host)

    host = {name: x for name, x in host.items() if x.itemsize == 1 and fits_a_device(x.dtype)}
    zero = Zero(3, mesh(data=3), pad=True)
    weights.save(tmp_path / "sharded", padded(host), dtype=dtype)
    loaded = weights.load(tmp_path / "sharded", zero.shard(jax.eval_shape(lambda: host)))
    assert_same_values({k: np.asarray(x.array)[:17] for k, x in loaded.items()}, host)


def test_narrow_tensors_are_those_of_the_safetensors_library(tmp_path):
    tree = {x.name: values(x) for x in map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2))}
    save_file(tree, tmp_path / "theirs.safetensors")
    weights.save(tmp_path / "ours.safetensors", tree, dtype=None)
    theirs, ours = (
        dict(safetensors.deserialize((tmp_path / f"{name}.safetensors").read_bytes()))
        for name in ("theirs", "ours")
    )
    assert ours == theirs
    assert_same_values(weights.load(tmp_path / "theirs.safetensors", Zero(3).shard(tree)), tree)
    weights.save(tmp_path / "int4.safetensors", {"q": np.array([-8, 7], jnp.int4)})
    assert_same_bits(load_file(tmp_path / "int4.safetensors"), np.int8([-8, 7]))
    with pytest.raises(ValueError, match="'z' is complex128, a dtype that safetensors lack"):
        weights.save(tmp_path / "no", {"z": np.zeros(2, complex)})
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.int8([8]), jnp.int4),
        (np.int8([-1]), jnp.uint4),
        (np.float32([100]), jnp.float4_e2m1fn),
        (np.float32([np.nan]), jnp.float4_e2m1fn),
        (np.float32([1000]), jnp.float8_e4m3fn),
        (np.float32([-1]), jnp.float8_e8m0fnu),
    ],
)
def test_a_narrow_leaf_refuses_what_it_cannot_hold(tmp_path, stored, dtype):
    save_file({"w": stored}, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match="beyond the range"):
        weights.load(tmp_path, {"w": np.ones(1, dtype)})


@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e8m0fnu])
def test_a_narrow_leaf_takes_rounded_values(tmp_path, dtype):
    stored = np.geomspace(1e-6, 6, 1000, dtype=np.float32)
    save_file({"w": stored}, tmp_path / "w.safetensors")
    assert_same_bits(weights.load(tmp_path, {"w": np.ones(1000, dtype)}), stored.astype(dtype))


@pytest.mark.parametrize(
    "make_zero",
    [
        lambda: Zero(1, offload="optimizer"),
        lambda: Zero(3, mesh(data=1), offload="all"),
        lambda: Zero(3, mesh(True, data=3), offload="all", pad=True),
    ],
    ids=["optimizer", "one device", "all, explicit and padded"],
)
def test_what_a_program_has_left_in_host_memory(tmp_path, make_zero):
    zero, w = make_zero(), normal(0, 32, 4).astype(jnp.bfloat16)
    params = zero.init(lambda: {"w": jnp.asarray(w)})
    state = zero.optimizer(optax.sgd(0.1)).init(params)
    assert jax.tree.leaves(state.master)[0].sharding.memory_kind == "pinned_host"
    with jax.set_mesh(zero.mesh):
        weights.save(tmp_path / "w.safetensors", params, state)
        state = weights.load_masters(tmp_path / "w.safetensors", state, params)
        checkpoint.save(tmp_path / "run", (params, state))
        restored = checkpoint.restore(tmp_path / "run", (params, state))
    assert_same_bits(load_file(tmp_path / "w.safetensors"), w.astype(np.float32))
    assert_same_bits(zero.unshard(restored), zero.unshard((params, state)))
