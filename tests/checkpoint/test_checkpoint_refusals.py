"""A checkpoint that is damaged or does not fit is refused by name, and nothing is lost."""

import json
import pickle
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same_bits, mesh, normal
from training import SHAPES, Run, arrays_of

import zero_jax
from zero_jax import Zero, checkpoint


def files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def clipped(tx):
    return optax.chain(zero_jax.clip_by_global_norm(1.0), tx)


@pytest.fixture(scope="module")
def run():
    return Run(Zero(3, pad=True))


@pytest.fixture(scope="module")
def state(run):
    return run.numbered()


@pytest.fixture(scope="module")
def original(state, tmp_path_factory):
    checkpoint.save(path := tmp_path_factory.mktemp("original") / "run", state)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-2]), "is truncated"),
        (lambda file: file.write_bytes(b""), "is truncated"),
        (lambda file: file.write_bytes(pickle.dumps(print)), "(is truncated|has grown)"),
    ],
    ids=["missing", "truncated", "empty", "a pickle"],
)
def test_any_damaged_file_is_named(state, path, damage, cause):
    needed = {path / "zero_jax.json": (path / "zero_jax.json").read_bytes()} | files(
        arrays_of(path)
    )
    assert len(needed) > 4
    for file, data in needed.items():
        damage(file)
        with pytest.raises(
            (ValueError, FileNotFoundError), match=f"{re.escape(file.name)} {cause}"
        ):
            checkpoint.restore(path, state)
        file.write_bytes(data)
    assert_same_bits(checkpoint.restore(path, state), state)


def test_one_changed_bit_is_noticed(tmp_path):
    tree = {"a": normal(0, 32, 32), "b": normal(1, 32, 32), "step": 1234567}
    checkpoint.save(tmp_path, tree)
    for part, cause in [
        (tree["b"].tobytes()[:16], "cannot give 'b'"),
        (b"1234567", "zero_jax.json does not match its checksum"),
    ]:
        ((file, data),) = ((file, data) for file, data in files(tmp_path).items() if part in data)
        file.write_bytes(data.replace(part, part[:-1] + bytes([part[-1] ^ 1])))
        with pytest.raises(ValueError, match=f"damaged.*{cause}"):
            checkpoint.restore(tmp_path, tree)


def test_nothing_is_unpickled(state, path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_same_bits(checkpoint.restore(path, state), state)


def test_a_newer_format(state, path):
    (path / "zero_jax.json").write_text(json.dumps({"format": 2, "leaves": "in a new way"}))
    with pytest.raises(ValueError, match=r"format version 2.*up to 1\. Upgrade"):
        checkpoint.restore(path, state)


def test_no_checkpoint(state, path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        checkpoint.restore(path / "elsewhere", state)
    with pytest.raises(FileNotFoundError, match=f"such as {re.escape(str(path))}"):
        checkpoint.restore(path.parent, state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        # Both shapes are padded to the same one.
        (
            {"shapes": SHAPES | {"embed": (18, 13)}},
            "'params/embed' is bfloat16[17, 13] in the checkpoint but bfloat16[18, 13] in `like`",
        ),
        ({"shapes": SHAPES | {"head": (8,)}}, "mu/head' is in `like` but not in the checkpoint"),
        ({"shapes": {"embed": (17, 13)}}, "mu/gain' is in the checkpoint but not in `like`"),
        ({"dtype": jnp.float16}, "bfloat16[17, 13] in the checkpoint but float16[17, 13]"),
        (
            {"inner": clipped(optax.sgd(0.1, momentum=0.9))},
            "the optimizer has changed: 'opt_state/inner/1/0' is ScaleByAdamState in the "
            "checkpoint but TraceState in `like`",
        ),
        # These two have the very arrays that AdamW has.
        ({"inner": clipped(optax.adabelief(0.1))}, "but ScaleByBeliefState in `like`"),
        ({"inner": clipped(optax.adam(0.1))}, "the optimizer has changed"),
    ],
)
def test_another_model_or_optimizer(run, original, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        checkpoint.restore(original, Run(run.zero, **options).abstract())


def test_optimizer_state_of_another_size(original):
    other = Run(Zero(1, mesh(data=3)), shapes=SHAPES | {"embed": (19, 13)})
    for like in (other.abstract(), other.start()):
        with pytest.raises(ValueError, match=r"mu/embed' is float32\[17, 13\] in the checkpoint"):
            checkpoint.restore(original, {"opt_state": like["opt_state"]}, partial=True)


def test_a_part_is_restored_only_when_asked_for(state, original):
    like = {"params": state["params"]}
    with pytest.raises(ValueError, match="partial=True"):
        checkpoint.restore(original, like)
    with pytest.raises(ValueError, match="'step' is in `like` but not"):
        checkpoint.restore(original, like | {"step": 0}, partial=True)
    with pytest.raises(ValueError, match=r"bfloat16\[\] in the checkpoint but a Python int"):
        checkpoint.restore(original, {"params": {"gain": 0}}, partial=True)


def test_an_abstract_tree_needs_a_layout(run, original):
    with pytest.raises(ValueError, match=r"on which devices .* `zero.shard\(like\)`"):
        checkpoint.restore(original, jax.eval_shape(run.start))


def test_a_checkpoint_is_replaced_only_when_asked(run, state, path):
    (path / "notes.txt").write_text("mine")
    before, new = files(path), run.numbered(2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        checkpoint.save(path, new)
    assert files(path) == before
    for tree in (new, state, new):
        checkpoint.save(path, tree, overwrite=True)
        assert_same_bits(checkpoint.restore(path, state), tree)
        assert len([child for child in path.iterdir() if child.is_dir()]) == 1
    assert (path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["thesis.tex", "arrays-12345678/mine.npy"])
def test_other_files_are_never_replaced(state, tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    for path in (tmp_path, file):
        with pytest.raises(FileExistsError, match=r"is not a checkpoint|is a file"):
            checkpoint.save(path, state, overwrite=True)
    with pytest.raises(OSError, match="was not saved"):
        checkpoint.save(file / "below", state)
    assert files(tmp_path) == {file: b"mine"}


def deleted():
    x = jnp.ones(3)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("leaf", "kind", "message"),
    [
        (object, TypeError, "'bad' is a object.*pickles nothing"),
        (lambda: np.array([{}]), TypeError, "'bad' is a ndarray"),
        (lambda: jax.ShapeDtypeStruct((3,), jnp.float32), TypeError, "'bad' .* no data"),
        (deleted, ValueError, "'bad' has been deleted.*donating"),
        (lambda: None, ValueError, "no leaves"),
    ],
)
def test_what_cannot_be_saved_changes_nothing(path, leaf, kind, message):
    before = files(path.parent)
    with pytest.raises(kind, match=message):
        checkpoint.save(path, {"bad": leaf()}, overwrite=True)
    assert files(path.parent) == before


def test_calls_in_the_wrong_place_or_order(state, tmp_path):
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: checkpoint.save(tmp_path, x))(1.0)
    with pytest.raises(TypeError, match="path must be a str or a Path, got a dict"):
        checkpoint.save(state, tmp_path)
