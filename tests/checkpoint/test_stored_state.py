"""An optimizer's state is stored and restored only with its own params, and into its own kind."""

import collections

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_same_bits, normal

from zero_jax import Zero, checkpoint, weights
from zero_jax.checkpoint import _snapshot

FOREIGN = r"(does not belong to the params|has a master of shape).*\(50, 3\).*\(53, 3\)"


def start(rows, dtype=jnp.float32, tx=None, stage=3):
    zero = Zero(stage, pad=stage == 3)
    params = zero.shard({"embed": {"table": normal(0, rows, 3)}, "table": normal(1, 8)}, dtype)
    return params, zero.optimizer(tx or optax.adam(0.1)).init(params)


@pytest.mark.parametrize(("dtype", "stage"), [(jnp.float32, 1), (jnp.bfloat16, 3)])
def test_50_rows_against_53_which_both_pad_to_56(tmp_path, monkeypatch, dtype, stage):
    (_, state), (params, own) = (start(rows, dtype, stage=stage) for rows in (50, 53))
    assert [x.shape for x in jax.tree.leaves(state)] == [x.shape for x in jax.tree.leaves(own)]
    mixed = {"params": params, "opt_state": state}
    for tree in (mixed, (params, state), TrainState(0, None, params, None, state)):
        with pytest.raises(ValueError, match=FOREIGN):
            checkpoint.save(tmp_path / "run", tree)
    with pytest.raises(ValueError, match=FOREIGN):
        weights.save(tmp_path / "weights", params, state)
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr(_snapshot, "check_belongs", lambda *_: None)  # As saves once were.
    checkpoint.save(tmp_path, mixed)

    def abstract(tree):
        return Zero(stage, pad=stage == 3).shard(jax.eval_shape(lambda: tree))

    for like in (mixed, {name: abstract(part) for name, part in mixed.items()}):
        assert_same_bits(checkpoint.restore(tmp_path, like), mixed)  # What was stored opens.
    for like in (own, abstract(own)):
        with pytest.raises(ValueError, match=r"\[50, 3\] in the checkpoint but float32\[53, 3\]"):
            checkpoint.restore(tmp_path, {"opt_state": like}, partial=True)
    assert_same_bits(checkpoint.restore(tmp_path, {"params": params}, partial=True), params)


@pytest.mark.parametrize("name", ["muon", "prodigy", "schedule_free_adamw", "ademamix", "dog"])
def test_so_is_the_state_of_a_contributed_optimizer(tmp_path, name):
    tx = getattr(optax.contrib, name)(0.1)
    (_, state), (params, own) = (start(rows, tx=tx) for rows in (50, 53))
    with pytest.raises(ValueError, match=FOREIGN):
        checkpoint.save(tmp_path, (params, state))
    checkpoint.save(tmp_path, (params, own))


def test_a_state_that_was_donated_zeroed_or_stacked_keeps_its_true_shapes(tmp_path):
    (params, state), (_, donated), (_, other) = start(50), start(50), start(53)
    checkpoint.save(tmp_path / "one", state)
    jax.tree.map(lambda x: x.delete(), (donated, other))
    for like in (donated, jax.tree.map(jnp.zeros_like, state)):
        assert_same_bits(checkpoint.restore(tmp_path / "one", like), state)
    with pytest.raises(ValueError, match=r"\[50, 3\] in the checkpoint but float32\[53, 3\]"):
        checkpoint.restore(tmp_path / "one", other)
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), (Zero(3).unshard(params), state))
    checkpoint.save(tmp_path / "two", stacked)
    assert_same_bits(checkpoint.restore(tmp_path / "two", stacked), stacked)


class Trainer(nnx.Module):
    def __init__(self, tx, rows=50):
        zero = Zero(1)
        self.net = zero.shard(nnx.Sequential(nnx.Linear(rows, 3, rngs=nnx.Rngs(0))))
        self.optimizer = zero.shard(nnx.Optimizer(self.net, zero.optimizer(tx), wrt=nnx.Param))


def test_nnx_optimizers(tmp_path):
    trainer, other = Trainer(optax.adam(0.1)), Trainer(optax.adam(0.1), rows=53)
    with pytest.raises(ValueError, match=FOREIGN):
        checkpoint.save(tmp_path, (other.net, trainer.optimizer))
    with pytest.raises(ValueError, match=FOREIGN):
        weights.save(tmp_path, other.net, trainer.optimizer)
    checkpoint.save(tmp_path, trainer)
    with pytest.raises(ValueError, match="ScaleByAdamState in the checkpoint but ScaleByBelief"):
        checkpoint.restore(tmp_path, Trainer(optax.adabelief(0.1)))


def test_what_only_looks_foreign_is_saved(tmp_path):
    (student, state), (teacher, _) = start(50), start(53)
    wide = {"w": normal(0, 24, 16), "b": normal(1, 16)}
    optimizers = optax.contrib.galore(0.1, rank=2), optax.adafactor(0.1, min_dim_size_to_factor=2)
    trees = [
        {"teacher": teacher, "student": student, "opt_state": state},
        {"norms": jax.tree.map(lambda _: np.float32(1), Zero(3).unshard(student)), "state": state},
        {"history": normal(0, 5), "state": Zero(1).optimizer(optax.adam(0.1)).init(wide["b"])},
        [(wide, Zero(1).optimizer(tx).init(wide)) for tx in optimizers],
    ]
    for tree in trees:
        checkpoint.save(tmp_path, tree, overwrite=True)
        assert_same_bits(checkpoint.restore(tmp_path, tree), tree)


def named_tuple(name):
    return collections.namedtuple(name, "moment")


def dataclass(name):
    return flax.struct.dataclass(type(name, (), {"__annotations__": {"moment": object}}))


@pytest.mark.parametrize("make_class", [named_tuple, dataclass])
def test_states_of_other_classes_with_the_same_fields(tmp_path, make_class):
    def state_of(name):
        own = optax.GradientTransformation(make_class(name), lambda g, state, _=None: (g, state))
        return start(8, tx=optax.chain(own, optax.sgd(0.1)))

    checkpoint.save(tmp_path, saved := state_of("Momentum"))
    assert_same_bits(checkpoint.restore(tmp_path, state_of("Momentum")), saved)
    with pytest.raises(ValueError, match="'1/inner/0' is Momentum in the checkpoint but Variance"):
        checkpoint.restore(tmp_path, state_of("Variance"))


def test_a_class_that_was_renamed_is_read_as_a_dictionary(tmp_path):
    checkpoint.save(tmp_path, named_tuple("Old")(np.arange(3)))
    with pytest.raises(ValueError, match="is Old in the checkpoint but New"):
        checkpoint.restore(tmp_path, named_tuple("New")(np.zeros(3, int)))
    assert_same_bits(checkpoint.restore(tmp_path, {"moment": np.zeros(3, int)}), np.arange(3))


def test_the_name_of_a_training_state_does_not_matter(tmp_path):
    state = start(8)
    checkpoint.save(tmp_path, named_tuple("Old")(state))
    assert_same_bits(checkpoint.restore(tmp_path, named_tuple("New")(state)), state)


def trained(tx, state=None):
    """Params and state after a compiled step of `tx`."""
    params, new = start(8, tx=tx)
    update = jax.jit(Zero(3, pad=True).optimizer(tx).update)
    return params, update(params, new if state is None else state, params)[1]


@pytest.fixture(scope="module")
def adam(tmp_path_factory):
    checkpoint.save(path := tmp_path_factory.mktemp("adam"), state := trained(optax.adam(0.1)))
    return path, state


@pytest.mark.parametrize("make", [optax.yogi, optax.adamax, optax.radam, optax.contrib.adopt])
def test_adams_state_is_refused_by_its_look_alikes(adam, make):
    like = start(8, tx=make(0.1))
    for tree in (like, Zero(1).shard(jax.eval_shape(lambda: like)), Zero(1).unshard(like)):
        with pytest.raises(ValueError, match=f"adam in the checkpoint but .*_{make.__name__}"):
            checkpoint.restore(adam[0], tree)


def test_a_jitted_init_does_not_hide_its_rule(adam):
    yogi = optax.yogi(0.1)
    like = start(8, tx=optax.GradientTransformation(jax.jit(yogi.init), yogi.update))
    with pytest.raises(ValueError, match="adam in the checkpoint but scale_by_yogi"):
        checkpoint.restore(adam[0], like)


def test_each_group_has_its_own_rule(tmp_path):
    def grouped(*makes):
        groups = {i: make(0.1) for i, make in enumerate(makes)}
        return start(8, tx=optax.partition(groups, {"embed": 0, "table": 1}))

    checkpoint.save(tmp_path, saved := grouped(optax.adam, optax.yogi))
    assert_same_bits(checkpoint.restore(tmp_path, grouped(optax.adam, optax.yogi)), saved)
    for makes in [(optax.yogi, optax.adam), (optax.adam, optax.adam), (optax.yogi, optax.yogi)]:
        with pytest.raises(ValueError, match="is the state of scale_by_"):
            checkpoint.restore(tmp_path, grouped(*makes))


def test_look_alikes_within_wrappers_and_modules(tmp_path):
    def wrapped(make):
        return optax.MultiSteps(optax.inject_hyperparams(make)(0.1), 2)

    checkpoint.save(tmp_path, Trainer(wrapped(optax.adam)))
    with pytest.raises(ValueError, match="'optimizer/opt_state' is the state of scale_by_adam"):
        checkpoint.restore(tmp_path, Trainer(wrapped(optax.radam)))


def test_other_hyperparameters_and_a_change_on_purpose_resume(adam, tmp_path):
    path, saved = adam
    like = start(8, tx=optax.adam(0.01, b1=0.5, eps=1e-3, nesterov=True))
    assert_same_bits(restored := checkpoint.restore(path, like), saved)
    checkpoint.save(tmp_path, changed := trained(optax.yogi(0.1), restored[1]))
    assert_same_bits(checkpoint.restore(tmp_path, start(8, tx=optax.yogi(0.1))), changed)


def test_the_rule_outlasts_an_nnx_step(tmp_path):
    trainer = Trainer(optax.adam(0.1))
    step = nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.state(net, nnx.Param)))
    step(trainer.net, trainer.optimizer)
    checkpoint.save(tmp_path, (trainer.net, trainer.optimizer))
    other = Trainer(optax.yogi(0.1))
    with pytest.raises(ValueError, match="scale_by_adam in the checkpoint but scale_by_yogi"):
        checkpoint.restore(tmp_path, (other.net, other.optimizer))
