"""`Zero` checks its options when it is built."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import mesh

from zero_jax import Zero


def test_default_mesh_is_every_device_on_one_auto_axis():
    zero = Zero(3)
    assert dict(zero.mesh.shape) == {"data": jax.device_count()}
    assert zero.mesh.auto_axes == ("data",)


def test_an_active_mesh_is_the_default():
    with jax.set_mesh(mesh(explicit=True, data=4, model=2)):
        assert Zero(3).mesh == mesh(explicit=True, data=4, model=2)


def test_is_a_frozen_hashable_value():
    zero = Zero(2, reduce_dtype="bfloat16", shard_axes=["data"])
    assert {zero: 1}[Zero(stage=2, reduce_dtype=jnp.bfloat16)] == 1
    assert zero != Zero(3, reduce_dtype=jnp.bfloat16) == dataclasses.replace(zero, stage=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        zero.stage = 1


@pytest.mark.parametrize("stage", [4, -1, "3", 2.0, True, None])
def test_bad_stage(stage):
    with pytest.raises(ValueError, match=rf"stage must be 0, 1, 2 or 3, got {stage!r}\. Use 1"):
        Zero(stage)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_axes": "fsdp"}, r"names 'fsdp', but the mesh has the axes \('data', 'model'\)"),
        ({"replica_axes": "host"}, r"replica_axes names 'host'.*Set replica_axes to"),
        ({"shard_axes": ()}, "shard_axes is empty"),
        ({"shard_axes": 0}, "shard_axes must be a mesh axis's name"),
        ({"shard_axes": ("data", "data")}, "'data' is named twice"),
        ({"replica_axes": "data"}, "'data' is named twice"),
        ({"sequence_axes": "model"}, "Add it to shard_axes or replica_axes"),
        ({"reduce_dtype": jnp.int32}, "reduce_dtype must be one of bfloat16, float16, float32"),
        ({"reduce_dtype": "fp32"}, "got 'fp32'"),
        ({"reduce_dtype": None}, "got None"),
        ({"reduce_dtype": jnp.float64}, "reduce_dtype must be one of"),
        ({"min_size": -1}, "min_size must be a whole number of elements, got -1"),
        ({"min_size": 1.5}, "min_size must be a whole number of elements, got 1.5"),
        ({"offload": "nvme"}, 'offload must be None, "optimizer", "all" or "disk", got .nvme.'),
        ({"offload": "all", "stage": 1}, "which stage 1 keeps whole. Use stage=3"),
        ({"pad": "yes"}, "pad must be True or False"),
        ({"pad": True, "stage": 2}, "pad=True shards params, which stage 2 keeps whole"),
        ({"model_specs": {"w": jax.P()}}, "model_specs must be a function"),
        ({"model_specs": print, "replica_axes": "model"}, "needs a mesh axis for tensor"),
        ({"shard_dims": 1}, "shard_dims must be a function"),
        ({"mesh": jax.devices()}, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Zero(**{"stage": 3, "mesh": mesh(data=4, model=2)} | options)


def test_import_is_silent_and_starts_no_backend():
    # The device count can be set only until a backend starts.
    code = "import zero_jax, pallas_kernels, jax; jax.config.update('jax_num_cpu_devices', 3)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
