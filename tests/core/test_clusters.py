"""Meshes on several machines and slices, with stand-ins for their devices."""

import dataclasses
import itertools
import json
import math

import jax
import pytest
from jax.experimental import mesh_utils

import zero_jax
from zero_jax import Zero, host_mesh
from zero_jax._cli import main
from zero_jax._planning import candidates, recipes, targets

KINDS = {
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    coords: tuple = ()
    core_on_chip: int = 0

    def memory_stats(self):
        return {"bytes_limit": 2**36}


def gpus(machines, per_process=8):
    return [Device(i, i // per_process, machine) for i, machine in enumerate(machines)]


def tpus(chip, topology, slices=1):
    x, y, z = [*map(int, topology.split("x")), 1][:3]
    cores = range(targets.TPUS[chip].devices)
    places = itertools.product(range(slices), range(z), range(y), range(x), cores)
    return [
        Device(i, i // (4 * len(cores)), place[0], "tpu", KINDS[chip], place[3:0:-1], place[4])
        for i, place in enumerate(places)
    ]


# Each has two hosts of 8 devices.
CLUSTERS = {
    "a process for each machine": gpus([0] * 8 + [1] * 8),
    "a process for each GPU": gpus([0] * 8 + [1] * 8, per_process=1),
    "tasks dealt out in turn": gpus([0, 1] * 8, per_process=1),
    "two TPU slices": tpus("v6e", "2x4", slices=2),
}


@pytest.fixture
def run_on(monkeypatch):
    create = mesh_utils.create_device_mesh

    def run_on(devices):
        def create_there(shape, given=devices, **options):
            return create(shape, given, **options)

        monkeypatch.setattr(jax, "devices", lambda: devices)
        monkeypatch.setattr(jax, "local_devices", lambda: devices[:1])
        monkeypatch.setattr(mesh_utils, "create_device_mesh", create_there)

    return run_on


def slices(mesh):
    return [device.slice_index for device in mesh.devices.flat]


def pasted(code):
    return eval(code, {"jax": jax, "zero_jax": zero_jax}).mesh


def printed_for(target, sizes):
    options = candidates.Setting.of({"stage": 3}, sizes).options
    return pasted(recipes.zero_code(options, target.with_sizes(sizes)))


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_everything_sees_the_same_hosts(run_on, cluster):
    run_on(CLUSTERS[cluster])
    quantized = {"stage": 3, "zero_quantized_gradients": True}
    config = {"train_batch_size": 16, "zero_optimization": quantized}
    flat, target = Zero(3).mesh, targets.present()
    assert (dict(flat.shape), flat.explicit_axes) == ({"data": 16}, ())
    assert set(flat.devices) == set(CLUSTERS[cluster])
    assert slices(flat) == [0] * 8 + [1] * 8
    assert target.sizes == {"host": 2, "device": 8}
    for mesh in (host_mesh(), target.mesh(), zero_jax.from_deepspeed(config).zero.mesh):
        assert (mesh.devices.shape, slices(mesh)) == ((2, 8), slices(flat))


def test_the_default_mesh_follows_the_links_within_each_tpu_slice(run_on):
    devices = CLUSTERS["two TPU slices"]
    expected = mesh_utils.create_hybrid_device_mesh((8,), (2,), devices).tolist()
    run_on(devices)
    assert Zero(3).mesh.devices.tolist() == expected != devices


def test_one_slice_has_the_mesh_that_jax_makes(run_on):
    for devices in (jax.devices(), tpus("v5p", "2x2x4"), tpus("v6e", "4x8"), gpus([0] * 8, 1)):
        run_on(devices)
        auto = (jax.sharding.AxisType.Auto,)
        assert Zero(3).mesh == jax.make_mesh((len(devices),), ("data",), auto, devices=devices)
        assert targets.present().sizes == {"data": len(devices)}


def test_unequal_machines_have_one_level(run_on):
    run_on(gpus([0] * 4 + [1] * 8, per_process=1))
    quantized = {"stage": 3, "zero_quantized_gradients": True}
    setup = zero_jax.from_deepspeed({"train_batch_size": 12, "zero_optimization": quantized})
    assert dict(setup.zero.mesh.shape) == targets.present().sizes == {"data": 12}
    assert printed_for(targets.present(), {"data": 3, "model": 4}).devices.shape == (3, 4)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize(
    "sizes",
    [{"data": 4, "model": 4}, {"host": 2, "device": 8}, {"host": 4, "device": 4}, {"x": 16}],
    ids=str,
)
def test_the_printed_mesh_is_the_planned_one_and_keeps_hosts_together(run_on, cluster, sizes):
    run_on(CLUSTERS[cluster])
    target = targets.present()
    mesh = printed_for(target, sizes)
    assert mesh == target.with_sizes(sizes).mesh()
    assert (dict(mesh.shape), slices(mesh)) == (sizes, [0] * 8 + [1] * 8)


@pytest.mark.parametrize("chip", targets.TPUS)
def test_the_printed_mesh_builds_on_every_tpu_slice(run_on, chip):
    for chips, topology in targets.TPUS[chip].slices.items():
        run_on(devices := tpus(chip, topology))
        count = len(devices)
        shapes = [{"data": count // n, "model": n} for n in (2, 4, 8) if n <= count <= 512]
        for sizes in ({"data": count}, *shapes):
            mesh = printed_for(targets.named(f"{chips}x{chip}"), sizes)
            assert (dict(mesh.shape), set(mesh.devices.flat)) == (sizes, set(devices))


@pytest.mark.parametrize("groups", [(32, 8), (16, 4), (8, 0), (4, 0)], ids=str)
def test_the_commands_meshes_build_on_four_machines(run_on, groups, tmp_path, capsys):
    sizes = dict(zip(["mics_shard_size", "zero_hpz_partition_size"], groups, strict=True))
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3, **sizes}}))
    main(["plan", "7B", "--target", "32xH100", "--deepspeed", str(tmp_path / "ds.json"), "--json"])
    found = json.loads(capsys.readouterr().out)
    run_on(gpus([0, 1, 2, 3] * 8, per_process=1))
    assert math.prod(found["mesh"].values()) == 32
    for mesh in (pasted(candidate["code"]) for candidate in found["candidates"]):
        assert (dict(mesh.shape), slices(mesh)) == (found["mesh"], sorted([0, 1, 2, 3] * 8))
