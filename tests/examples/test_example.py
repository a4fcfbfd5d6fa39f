"""The example GPT trains, and reads text however it was saved."""

import json
import re
import unicodedata

import corpus
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import train_gpt
from texts import NOT_PROSE, PROSE

pytestmark = pytest.mark.long

TEXT = "Déjà vu: the same words,\nline after line.\n"


def test_a_short_run_on_the_users_text(tmp_path, capsys):
    (tmp_path / "book.txt").write_text(TEXT * 40, encoding="utf-8")
    options = ["--steps=30", "--layers=1", "--width=32", "--context=16", "--learning-rate=0.02"]
    train_gpt.run(*train_gpt.parse(["--text", str(tmp_path / "book.txt"), *options]))
    out, progress = capsys.readouterr()

    assert "30/30" in progress
    assert "tokens/s" in out
    for kind in ("train", "validation"):
        losses = [float(x) for x in re.findall(rf"{kind} loss (\S+)", out)]
        assert losses[-1] < losses[0] / 2
    assert set(re.search(r"Sample: (.*?)\n\nBytes", out, re.DOTALL)[1]) <= set(TEXT)
    table = re.findall(r"([\d,]+) +([\d,]+) = \d+Ψ", out.replace(",", ""))
    assert len(table) == 4
    assert all(int(measured) <= 1.03 * int(paper) for measured, paper in table)


class Bigrams(nn.Module):
    """Trains as the GPT does, and compiles in a fraction of the time."""

    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        return nn.Embed(self.vocabulary, self.vocabulary)(tokens).astype(jnp.float32)

    @nn.nowrap
    def loss(self, params, tokens):
        logits = self.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def test_a_short_run_by_a_deepspeed_config(tmp_path, capsys):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 2,
        "fp16": {"enabled": True, "initial_scale_power": 24, "hysteresis": 1},
        "bf16": {"enabled": "auto"},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"},
        },
        "zero_optimization": {"stage": 2},
    }
    (tmp_path / "book.txt").write_text(TEXT * 40, encoding="utf-8")
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = ["--text", str(tmp_path / "book.txt"), "--deepspeed", str(tmp_path / "config.json")]
    text, args = train_gpt.parse([*files, "--steps=40", "--context=16", "--learning-rate=0.2"])
    params = train_gpt.train(args.setup.zero, Bigrams(len(text.alphabet)), text, args)
    out = capsys.readouterr().out

    assert (args.setup.zero.stage, args.setup.batch_size) == (2, 2 * 2 * 8)
    assert args.setup.schedule(3) == pytest.approx(0.2)
    assert {x.dtype for x in jax.tree.leaves(params)} == {jnp.dtype(jnp.float16)}
    # The first scale overflows, which it could not if the loss were not multiplied by it.
    assert re.search(r"^[1-9] steps had non-finite", out, re.MULTILINE)
    losses = [float(x) for x in re.findall(r"train loss (\S+)", out)]
    assert losses[-1] < losses[0] / 2 < 2


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, [], "Cannot read .*config.json: No such file"),
        ('{\n"train_batch_size" 8}', [], "Broken syntax on line 2"),
        ('{"train_batch_size": 8}', ["--rows=4"], "--rows has no effect"),
        (
            '{"train_batch_size": 8, "optimizer": {"type": "Adam"}}',
            ["--learning-rate=0.1"],
            "--learning-rate has no effect",
        ),
    ],
)
def test_a_bad_config_ends_with_a_message(tmp_path, capsys, config, options, message):
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(SystemExit, match="2"):
        train_gpt.parse(["--deepspeed", str(tmp_path / "config.json"), *options])
    assert re.search(message, capsys.readouterr().err)


def test_the_default_text_is_prose_without_repeats():
    paragraphs = [line for line in corpus.python_reference().splitlines() if len(line) > 200]
    assert len(paragraphs) > 300
    assert len(set(paragraphs)) == len(paragraphs)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), None),
        (TEXT.encode("utf-16"), "utf-16"),
        (TEXT.replace("\n", "\r\n").encode(), None),
        (TEXT.replace("\n", "\r").encode(), None),
        (unicodedata.normalize("NFD", TEXT).encode(), None),
        (TEXT.strip().encode(), None),
        (TEXT.replace(" ", "\xa0").replace("\n", " \n").encode(), None),
        (TEXT.encode("cp1252"), "cp1252"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, data, encoding):
    (tmp_path / "text").write_bytes(data)
    assert corpus.read(tmp_path / "text", encoding) == TEXT


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize("name", NOT_PROSE)
def test_what_is_not_prose_is_refused_by_its_kind_whatever_its_name(tmp_path, name, encoding):
    data, kind = NOT_PROSE[name]
    (tmp_path / "book.txt").write_bytes(data)
    with pytest.raises(corpus.CorpusError, match=rf"book\.txt is [^.]*{kind}"):
        corpus.read(tmp_path / "book.txt", encoding)


@pytest.mark.parametrize("name", PROSE)
def test_prose_that_resembles_data_is_read(tmp_path, name):
    (tmp_path / name).write_text(PROSE[name], encoding="utf-8")
    assert corpus.read(tmp_path / name).split() == PROSE[name].split()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, [], "Cannot read .*: No such file"),
        (b"fine\n" + TEXT.encode("cp1252"), [], "line 2 has the byte 0xe9.*--encoding cp1252"),
        (b"\xef\xbb\xbf\n\xe9", [], "line 2 has the byte 0xe9"),
        (TEXT.encode("utf-16"), [], "not UTF-8 text.*--encoding utf-16"),
        ('{"text": "a"}'.encode("utf-16"), ["--encoding=utf-16"], "is JSON"),
        ("plain".encode("utf-16-le"), [], "control characters.*--encoding utf-16-le"),
        (b"short", [], "has 6 characters.*at least 650"),
        (b"text", ["--encoding", "utf-9"], "'utf-9' is not a text encoding"),
        (b"text", ["--steps", "0"], "at least 1, got '0'"),
        (b"text", ["--width", "20"], "multiple of 8, got 20"),
    ],
)
def test_bad_input_ends_with_a_message(tmp_path, capsys, data, options, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match="2"):
        train_gpt.parse(["--text", str(tmp_path / "text"), *options])
    assert re.search(message, capsys.readouterr().err)
