"""A device's memory, from which `activation_memory="auto"` follows."""

import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from budgets import summary_of, trace
from helpers import mesh

from zero_jax import Zero
from zero_jax._core.chips import memory_of
from zero_jax._grad.budget import DeviceMemory

GIB = 2**30


def memory(limits, kind="NVIDIA H100 80GB HBM3", is_multi_process=False):
    def device(limit):
        stats = limit and {"bytes_limit": limit}
        return types.SimpleNamespace(
            id=0, platform="gpu", device_kind=kind, memory_stats=lambda: stats
        )

    devices = list(map(device, limits))
    stand_in = mock.Mock(
        devices=np.array(devices), local_devices=devices, is_multi_process=is_multi_process
    )
    return memory_of(stand_in)


def test_it_is_the_least_that_an_allocator_reports_and_ignores_a_few_mib():
    assert memory([60 * GIB + 3 * 2**20, 61 * GIB]) == memory([60 * GIB + 2**20]) == 60 * GIB
    assert memory_of(mesh()) is None


def test_without_an_allocators_word_it_is_jaxs_share_of_the_models(monkeypatch):
    assert (memory([None]), memory([None], "Unknown")) == (59.25 * GIB, None)
    assert memory([None], "TPU7x") == 94.75 * GIB
    for name, share in {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": 0.5,
        "XLA_CLIENT_MEM_FRACTION": 0.9,
    }.items():
        monkeypatch.setenv(name, str(share))
        assert memory([None]) == memory([int(share * 84_942_979_072)])
    monkeypatch.setenv(name, "90%")
    with pytest.raises(ValueError, match=f"{name} must be a share"):
        memory([None])


def memory_in_this_process():
    return memory([(50 + jax.process_index()) * GIB], is_multi_process=True)


def test_processes_agree_on_it():
    first, second = processes.run(memory_in_this_process, devices=(1, 1))
    assert first == second and first in (50 * GIB, 51 * GIB)


@pytest.mark.parametrize(
    ("options", "bytes_a_weight"),
    [
        ({"stage": 3}, 14 / 8),
        ({"stage": 1}, 2 + 12 / 8),
        ({"stage": 3, "offload": "optimizer"}, 2 / 8),
    ],
)
def test_auto_is_what_the_model_state_leaves(options, bytes_a_weight):
    zero = Zero(mesh=mesh(), activation_memory=DeviceMemory(GIB), **options)
    w, x = (jax.ShapeDtypeStruct((n, 8192), jnp.bfloat16) for n in (8192, 8))
    budget = summary_of(trace(zero, lambda w, x: (x @ w).sum(), w, x)[0]).budget
    assert budget == int(0.9 * (GIB - bytes_a_weight * w.size - 2 * 8192))
