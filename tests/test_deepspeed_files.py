"""Config files read the same however they were saved, and broken ones say where."""

import codecs
import json

import pytest

from zero_jax._deepspeed import read_settings

CLEAN = """\
{
  "train_batch_size": 32,
  "gradient_accumulation_steps": 2,
  "bf16": {"enabled": true},
  "optimizer": {
    "type": "AdamW",
    "params": {"lr": 0.0003, "betas": [0.9, 0.95]}
  },
  "zero_optimization": {
    "stage": 3,
    "stage3_param_persistence_threshold": 500000000
  }
}
"""


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "ds_config.json"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_settings(path, 8)

    return read


SAVED = {
    "clean": CLEAN,
    "one line": json.dumps(json.loads(CLEAN)),
    "line comments": "// Mine.\n" + CLEAN.replace("32,", '32, // "A" {step}, it\'s'),
    "hash comments": CLEAN.replace("500000000", "500000000  # Large."),
    "block comments": CLEAN.replace('"stage"', '/* "stage": 2,\n */ "stage"'),
    "trailing commas": CLEAN.replace("]}", ",],},").replace("000\n  }", "000,\n  },"),
    "comma left out at a line's end": CLEAN.replace("32,", "32"),
    "single quotes": CLEAN.replace('"', "'"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "Windows-1252": ("// Déjà vu\n" + CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "exponents": CLEAN.replace("500000000", "5e8").replace("0.0003", "3E-4").replace("32", "32.0"),
    "numbers as text": CLEAN.replace("500000000", '"5e8"').replace("0.0003", '"3e-4"'),
    "lower case": CLEAN.replace("AdamW", "adamw"),
    "upper case": CLEAN.replace("AdamW", "ADAMW").replace("true", '"TRUE"'),
}


@pytest.mark.parametrize("name", SAVED)
def test_reads_the_same_however_it_was_saved(read, name):
    settings = read(SAVED[name])
    assert settings == read_settings(json.loads(CLEAN), 8)
    assert (settings.lr, settings.sharding.min_size) == (3e-4, 500_000_001)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ('"stage": 3', '"stage" 3', 10),
        ('"stage": 3', '"stage": ', 10),
        ('"stage": 3,', '"stage": 3,,', 10),
        ('"stage": 3', 'stage": 3', 10),
        ('"stage": 3', "\u201cstage\u201d: 3", 10),
        ('"stage": 3', '"stage": 3x', 10),
        ('"stage": 3', '/* "stage": 3', 10),
        ('"AdamW"', '"AdamW', 6),
        ('"AdamW"', "AdamW", 6),
        ("true", "True", 4),
        ("0.0003", "0,0003", 7),
        ("0.0003", "1e999", 7),
        ("0.95]", "0.95", 7),
        ("  }\n}\n", "  }\n", 12),
        ("  }\n}\n", "  }\n}\n}\n", 14),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_broken_syntax_names_the_line(read, old, new, line, newline):
    with pytest.raises(ValueError, match=rf"ds_config\.json: Broken syntax on line {line},"):
        read(CLEAN.replace(old, new).replace("\n", newline))


def test_punctuation_within_quotes_is_no_mistake(read):
    notes = '{"_comment": "a, b {c} \\"d\\" // e", "tensorboard": {"job_name": "it\'s [1],"},'
    assert set(read(notes + CLEAN[1:]).ignored) == {"_comment", "tensorboard"}


REFUSED = {
    r"zero_optimization\.stage is given twice": CLEAN.replace('"stage": 3,', '"stage": 3,' * 2),
    "over 1 MB": CLEAN + " " * 1_000_000,
    "over 2,000 keys": json.dumps(dict.fromkeys(range(2001))),
    "nested over 32 levels": '{"a":' * 40 + "1" + "}" * 40,
    "nested over 32 levels deep": "[" * 900_000,
    "should start an object": "[1, 2]",
    "is empty": " \n// Nothing.\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(read, message):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])


def test_what_is_not_a_config(tmp_path):
    endless = {}
    endless["zero_optimization"] = endless
    with pytest.raises(ValueError, match="nested over"):
        read_settings(endless, 8)
    with pytest.raises(ValueError, match="JSON text"):
        read_settings(CLEAN, 8)
    with pytest.raises(TypeError, match="a path or a dict, got a NoneType"):
        read_settings(None, 8)
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        read_settings(str(tmp_path / "absent.json"), 8)
