"""The driver on small jaxprs, against what `jit` makes of them with arrays in device memory."""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

from zero_jax._core import disk_shard
from zero_jax._core.disk_array import DiskArray
from zero_jax._core.disk_shard import DiskShard
from zero_jax._core.memory import Tier, move, to_device
from zero_jax._core.mesh import Axes
from zero_jax._driver import Driver, lifetimes, programs, stages, streams
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.sliced import Elementwise, sliced

LAYERS, WIDTH = 5, 16
STACK, ROWS, WHOLE = jax.P(None, "data"), jax.P("data"), jax.P()


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    """So that small arrays take many programs and pieces."""
    monkeypatch.setattr(stages, "SEGMENT_BYTES", 0)
    monkeypatch.setattr(lifetimes, "MIN_DONATED_BYTES", 0)
    monkeypatch.setattr(disk_shard, "PIECE_SIZE", 24)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices()[:4])

    def sharding(self, spec):
        return NamedSharding(self.mesh, spec)

    def on_device(self, x, spec=WHOLE):
        return jax.device_put(x, self.sharding(spec))

    def on_disk(self, x, spec):
        array = DiskArray.zeros(x.shape, x.dtype, self.sharding(spec), self.folder)
        return array.write(self.on_device(x, spec))

    def driver(self, fn, args, specs, donated=()):
        def type_of(x):
            if not isinstance(x, DiskArray):
                return x
            sharding = x.sharding.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        program = jax.make_jaxpr(fn)(*map(type_of, args))
        return Driver(program, list(map(self.sharding, specs)), self.folder, set(donated))

    def elementwise(self, fn, shape, dim, tiers, targets, *operands):
        layout = Layout(Axes(self.mesh, ("data",)), shape, ((),) * len(shape), dim)
        jaxpr = jax.make_jaxpr(fn)(*(jnp.zeros((), x.dtype) for x in operands))
        return sliced(Elementwise(jaxpr, layout, tiers, targets), operands)

    def stored_bytes(self):
        return sum(x.stat().st_size for x in self.folder.rglob("c.*"))


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, shape).astype(np.float32)


def store(x):
    return move(x, Tier.HOST)


def close(found, expected):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(x), y, rtol=2e-5, atol=2e-6)


def files_of(array):
    return [shard._path for shard in array.shards]


def spy(monkeypatch, owner, name, before):
    original = getattr(owner, name)

    def wrapped(self, *args, **kwargs):
        before(self, *args)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, wrapped)


def gradient_sums(weights, sums, batches, store=store):
    """Backpropagation by hand over micro-batches, with every array but `batches` offloaded."""

    def forward(x, w):
        return jnp.tanh(x @ to_device(w)), store(x)

    def backward(dy, layer):
        w, x, total = map(to_device, layer)
        dx, dw = jax.vjp(lambda x, w: jnp.tanh(x @ w), x, w)[1](dy)
        return dx, store(total + dw)

    def microbatch(sums, x):
        y, inputs = lax.scan(forward, x, weights)
        return lax.scan(backward, y, (weights, inputs, sums), reverse=True)[1], (y**2).sum() / 2

    return lax.scan(microbatch, sums, batches)


def gradient_problem(bench):
    weights, sums = random(LAYERS, WIDTH, WIDTH), random(LAYERS, WIDTH, WIDTH, seed=1)
    batches = random(3, 8, WIDTH, seed=2)
    args = (
        bench.on_disk(weights, STACK),
        bench.on_disk(sums, STACK),
        bench.on_device(batches, STACK),
    )
    expected = jax.jit(lambda *args: gradient_sums(*args, store=lambda x: x))(
        weights, sums, batches
    )
    return args, expected, bench.driver(gradient_sums, args, [STACK, WHOLE], donated=[1])


def test_nested_scans_add_up_in_place_and_keep_activations_off_the_disk(bench, monkeypatch):
    args, expected, driver = gradient_problem(bench)
    files, written = files_of(args[1]), set()
    spy(monkeypatch, DiskShard, "write", lambda shard, *_: written.add(shard._path))
    results = driver(*args)
    close(results, expected)
    assert args[1].is_deleted()
    assert not args[0].is_deleted()
    assert files_of(results[0]) == files
    assert written == set(files)


def test_a_second_call_compiles_nothing_and_leaves_its_arguments_that_are_not_donated(bench):
    weights, x = random(LAYERS, WIDTH, WIDTH), random(8, WIDTH)

    def fn(weights, x):
        return lax.scan(lambda x, w: (x @ to_device(w), store(2 * to_device(w))), x, weights)

    args = bench.on_disk(weights, STACK), bench.on_device(x, ROWS)
    driver = bench.driver(fn, args, [ROWS, STACK])
    driver(*args)
    with jax.no_tracing():
        results = driver(*args)
    close([*results, *args], [np.linalg.multi_dot([x, *weights]), 2 * weights, weights, x])


@pytest.mark.parametrize("ahead", [1, 3 * 4 * WIDTH**2])
def test_reads_run_ahead_of_the_programs_within_their_bound(bench, monkeypatch, ahead):
    monkeypatch.setattr(streams, "READ_AHEAD_BYTES", ahead)
    args = bench.on_disk(random(12, WIDTH, WIDTH), STACK), bench.on_device(random(8, WIDTH))
    driver = bench.driver(
        lambda ws, x: lax.scan(lambda x, w: (x @ to_device(w), None), x, ws)[0], args, [WHOLE]
    )
    reads, leads = [], []
    spy(monkeypatch, DiskShard, "read", lambda *_: reads.append(None))
    original = jax.block_until_ready
    monkeypatch.setattr(
        jax,
        "block_until_ready",
        lambda x: (leads.append(len(reads) / 4 - len(leads) - 1), original(x)),
    )
    driver(*args)
    assert max(leads) == -(-ahead // (4 * WIDTH**2))


def test_unrolled_layers_share_their_programs(bench, monkeypatch):
    weights, x = [random(WIDTH, WIDTH, seed=i) for i in range(6)], random(8, WIDTH)

    def fn(x, *weights):
        for i, w in enumerate(weights):
            x = jax.nn.silu(x @ to_device(w)) * (2.0 if i == 4 else 3.0)
        return x

    made = []
    spy(monkeypatch, programs.Program, "__init__", lambda *_: made.append(None))
    args = bench.on_device(x, ROWS), *(bench.on_disk(w, ROWS) for w in weights)
    close(bench.driver(fn, args, [ROWS])(*args), [fn(x, *weights)])
    assert len(made) == 3  # The last has a result's sharding, and the fifth another factor.


@pytest.mark.parametrize("is_donated", [True, False])
def test_an_update_in_pieces_leaves_padding_out(bench, is_donated):
    shape, padding = (3, 14, 10), ((0, 0), (0, 2), (0, 0))
    param, moment, grad = (np.pad(random(*shape, seed=i), padding) for i in range(3))

    def update(p, m, g, rate):
        m = 0.5 * m + g + 1
        return p - rate * m, m, g + 1, m * m

    def fn(*operands):
        tiers = Tier.DEVICE, Tier.HOST, Tier.DEVICE
        return bench.elementwise(update, shape, 1, tiers, (0, 1, None), *operands)

    args = bench.on_device(param, STACK), bench.on_disk(moment, STACK)
    args += bench.on_disk(grad, WHOLE), bench.on_device(np.float32(0.1))  # Sharded otherwise.
    files = files_of(args[1])
    results = bench.driver(fn, args, [STACK] * 3 + [WHOLE], [0, 1] * is_donated)(*args)
    *arrays, squares = update(*(x[:, :14] for x in (param, moment, grad)), 0.1)
    close(results, [*(np.pad(x, padding) for x in arrays), squares.sum()])
    assert (files_of(results[1]) == files) == is_donated
    assert [x.is_deleted() for x in args] == [is_donated, is_donated, False, False]
    if not is_donated:
        close(args[:2], [param, moment])


def test_a_donated_array_is_not_overwritten_while_it_has_a_reader(bench):
    x = random(8, WIDTH)

    def fn(x):
        (new,) = bench.elementwise(lambda x: x + 1, x.shape, 0, (Tier.HOST,), (0,), x)
        return new, to_device(x) * to_device(new)

    args = (bench.on_disk(x, ROWS),)
    close(bench.driver(fn, args, [ROWS, ROWS], [0])(*args), [x + 1, x * (x + 1)])


def test_a_stack_is_not_overwritten_in_the_other_order(bench):
    x = random(LAYERS, WIDTH)

    def fn(x):
        # Each layer's result comes from the layer before, and is a carry in between.
        first = store(jnp.zeros(WIDTH))
        return lax.scan(lambda held, w: (store(to_device(w) + 1), held), first, x)[::-1]

    args = (bench.on_disk(x, STACK),)
    expected = np.concatenate([np.zeros((1, WIDTH)), x[:-1] + 1]), x[-1] + 1
    close(bench.driver(fn, args, [STACK, ROWS], [0])(*args), expected)


def test_each_result_has_a_buffer_of_its_own(bench):
    x, y = random(8, WIDTH), random(4)

    def fn(kept, given, y):
        new, twice = store(to_device(kept) + 1), y * 2
        return kept, given, given, new, new, y, twice, twice, 3.0

    args = bench.on_disk(x, ROWS), bench.on_disk(2 * x, ROWS), bench.on_device(y)
    specs = [ROWS, ROWS, STACK, ROWS, ROWS, WHOLE, WHOLE, WHOLE, WHOLE]
    results = bench.driver(fn, args, specs, [1])(*args)
    assert [x.sharding.spec for x in results] == specs
    values = [x, 2 * x, 2 * x, x + 1, x + 1, y, 2 * y, 2 * y, 3]
    for result, expected in zip(results, values, strict=True):
        close([result], [expected])
        result.delete()
    close([args[0], args[2]], [x, y])


def test_layers_that_lie_on_different_devices(bench):
    x = random(8, 3)

    def fn(x):
        return lax.scan(lambda c, w: (c + to_device(w), store(c * to_device(w))), jnp.ones(3), x)

    args, sums = (bench.on_disk(x, ROWS),), 1 + np.cumsum(x, 0)
    close(bench.driver(fn, args, [WHOLE, ROWS], [0])(*args), [sums[-1], (sums - x) * x])


@pytest.mark.parametrize("spec", [STACK, ROWS], ids=["whole layers", "split layers"])
def test_a_python_loop_reads_and_writes_a_layer_at_a_time(bench, monkeypatch, spec):
    x, sizes = random(4, WIDTH), []

    def fetch(stack, i):
        return to_device(lax.slice_in_dim(stack, i, i + 1))

    def write(stack, i, row):
        return lax.dynamic_update_slice(stack, store(row), (i, 0), allow_negative_indices=False)

    def fn(x):
        squares = store(jnp.zeros(x.shape))
        for i in (3, 1, 2, 0):
            squares = write(squares, i, fetch(x, i) ** 2)
        for i in (1, 2):  # Each reads what was just written, and two layers stay as they are.
            x = write(x, i, fetch(x, i) + fetch(x, i - 1))
        return x, squares

    spy(monkeypatch, programs.Program, "__call__", lambda p, *_: sizes.extend(p.out_types))
    args = (bench.on_disk(x, spec),)
    close(bench.driver(fn, args, [spec] * 2, [0])(*args), [[*np.cumsum(x[:3], 0), x[3]], x**2])
    assert max(x.size for x in sizes) == (WIDTH if spec == STACK else x.size)


@pytest.mark.parametrize("flag", [True, False])
def test_branches_and_while_loops_get_their_arrays_whole(bench, flag):
    w = random(WIDTH, WIDTH)

    def fn(w, flag):
        new = lax.cond(flag, lambda: store(to_device(w).T), lambda: w)
        step = lambda c: (c[0] + 1, c[1] @ to_device(new))  # noqa: E731
        return new, lax.while_loop(lambda c: c[0] < 2, step, (0, jnp.ones(WIDTH)))[1]

    args, new = (bench.on_disk(w, ROWS), bench.on_device(flag)), w.T if flag else w
    close(bench.driver(fn, args, [ROWS, WHOLE], [0])(*args), [new, np.ones(WIDTH) @ new @ new])


def test_effects_happen_once_and_in_order(bench):
    seen, x = [], random(LAYERS, WIDTH)

    def layer(key, w):
        jax.debug.callback(seen.append, to_device(w)[0], ordered=True)
        return jax.random.split(key)[0], jax.random.normal(key)

    def fn(x):
        return lax.scan(layer, jax.random.key(0), x, reverse=True)[1]

    bench.mesh = jax.make_mesh((1,), ("data",), (AxisType.Auto,), devices=jax.devices()[:1])
    args = (bench.on_disk(x, STACK),)
    results = bench.driver(fn, args, [WHOLE])(*args)
    jax.effects_barrier()
    close(seen, x[::-1, 0])
    close(results, [fn(x)])


def test_arrays_that_nothing_reads_are_never_made(bench, monkeypatch):
    @jax.custom_vjp
    def read(w, sink):
        return w

    read.defvjp(lambda w, sink: (w, None), lambda _, g: (None, g))

    def fn(weights):
        def layer(total, xs):
            w, sink = lax.optimization_barrier((to_device(xs[0]), xs[1]))
            return total + read(w, sink).sum(), None

        return lax.scan(layer, 0.0, (weights, jnp.zeros(weights.shape)))[0]

    x, sizes = random(LAYERS, WIDTH), []
    spy(monkeypatch, programs.Program, "__call__", lambda p, *_: sizes.extend(p.out_types))
    args = (bench.on_disk(x, STACK),)
    close(bench.driver(fn, args, [WHOLE])(*args), [x.sum()])
    assert max(x.size for x in sizes) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failure_halfway_leaves_no_write_and_nothing_half_updated(bench, monkeypatch, error):
    args, _, driver = gradient_problem(bench)
    original, writes = DiskShard.write, []

    def write(shard, *args):
        if len(writes) == 30:
            raise error
        writes.append(original(shard, *args))
        return writes[-1]

    monkeypatch.setattr(DiskShard, "write", write)
    with pytest.raises(error):
        driver(*args)
    assert all(pending.done() for pending in writes)
    assert [x.is_deleted() for x in args] == [False, True, False]
    assert bench.stored_bytes() == args[0].nbytes
    with pytest.raises(RuntimeError, match="has been deleted"):
        driver(*args)


def test_a_failure_before_the_first_overwrite_costs_no_state(bench, monkeypatch):
    x = random(8, WIDTH)

    def fn(x, y):
        grad = store(to_device(x) ** 2)
        return *bench.elementwise(jnp.subtract, x.shape, 0, (Tier.HOST,), (0,), x, grad), y + 1

    def interrupt(*_):
        raise KeyboardInterrupt

    args = bench.on_disk(x, ROWS), bench.on_device(x[0, 0])
    driver = bench.driver(fn, args, [ROWS, WHOLE], [0, 1])
    with monkeypatch.context() as patch:
        spy(patch, DiskShard, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            driver(*args)
    close(driver(*args), [x - x**2, x[0, 0] + 1])


def test_an_array_of_another_mesh_is_read_as_it_was_written(bench):
    x, other = random(8, WIDTH), Bench(bench.folder)
    other.mesh = jax.make_mesh((2, 2), ("copy", "data"), (AxisType.Auto,) * 2)
    array = other.on_disk(x, ROWS)
    like = (bench.on_disk(x, ROWS),)
    close(bench.driver(lambda x: store(to_device(x) * 2), like, [ROWS], [0])(array), [2 * x])


def test_temporaries_are_removed_and_a_lack_of_room_for_them_costs_no_state(bench, monkeypatch):
    x = random(8, WIDTH)

    def fn(x):
        grad = store(to_device(x) ** 2)
        return bench.elementwise(jnp.subtract, x.shape, 0, (Tier.HOST,), (0,), x, grad)

    args = (bench.on_disk(x, ROWS),)
    driver = bench.driver(fn, args, [ROWS], [0])
    with monkeypatch.context() as patch:
        usage = disk_shard.shutil.disk_usage(bench.folder)._replace(free=x.nbytes - 1)
        patch.setattr(disk_shard.shutil, "disk_usage", lambda _: usage)
        with pytest.raises(OSError, match="bytes free"):
            driver(*args)
    results = driver(*args)
    close(results, [x - x**2])
    assert bench.stored_bytes() == x.nbytes
    del results, args
    gc.collect()
    assert os.listdir(bench.folder) == []


def test_a_mutable_array_across_programs_is_refused(bench):
    def fn(x):
        total = jax.new_ref(0.0)

        def layer(_, w):
            total[...] += to_device(w).sum()
            return None, None

        lax.scan(layer, None, x)
        return total[...]

    args = (bench.on_disk(random(LAYERS, WIDTH), STACK),)
    with pytest.raises(NotImplementedError, match=r"jax\.Ref"):
        bench.driver(fn, args, [WHOLE])(*args)
