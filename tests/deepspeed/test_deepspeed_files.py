"""Config files read the same however they were saved, and broken ones say where."""

import codecs
import json
import subprocess
import sys

import pytest

from zero_jax._deepspeed import keys, read_settings, section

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
    "no outer braces": CLEAN[1:-2].replace('n": {', 'n":\n  {'),
    "one line": json.dumps(json.loads(CLEAN)),
    "line comments": "// Mine.\n" + CLEAN.replace("32,", '32, // "A" {step}, it\'s'),
    "hash comments": CLEAN.replace("500000000", "500000000  # Large."),
    "block comments": CLEAN.replace('"stage"', '/* "stage": 2,\n */ "stage"'),
    "trailing commas": CLEAN.replace("]}", ",],},").replace("000\n  }", "000,\n  },"),
    "comma left out at a line's end": CLEAN.replace("32,", "32"),
    "single quotes": CLEAN.replace('"', "'"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "accents": "// Déjà vu\n" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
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
    "data",
    [
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        ("// Déjà vu\n" + CLEAN).encode("cp1252"),
    ],
    ids=["UTF-16", "UTF-16, big-endian", "Windows-1252"],
)
def test_other_encodings_are_refused(read, data):
    with pytest.raises(ValueError, match=r"ds_config\.json: .*not UTF-8.*Save it as UTF-8"):
        read(data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"stage": 3', '"stage" 3', "Broken syntax on line 10:"),
        ('"stage": 3', '"stage": ', "Broken syntax on line 10:"),
        ('"stage": 3,', '"stage": 3,,', "Broken syntax on line 10:"),
        ('"stage": 3', '"stage: 3', "Broken syntax on line 11:.*line before"),
        ('"AdamW"', '"AdamW', "Broken syntax on line 7:.*line before does not close its quote"),
        ("0.0003", "0,0003", "Broken syntax on line 7:"),
        ("0.95]", "0.95", "Broken syntax on line 7:"),
        ("  }\n}\n", "  }\n", "Broken syntax on line 13:"),
        ("  }\n}\n", "  }\n}\n}\n", "Broken syntax on line 14:"),
        ("true", "True", "Broken syntax on line 14:.*such as True"),
        ('"stage": 3', 'stage": 3', "The key 'stage\"' needs one straight quote"),
        ('"bf16"', "\u201cbf16\u201d", "The key '\u201cbf16\u201d' needs one straight quote"),
        ('  "bf16"', '\xa0\xa0"bf16"', r"The key '\\xa0\\xa0\"bf16\"' needs"),
        ('"stage": 3', '/* "stage": 3', "A comment or a string is never closed"),
        ("32,", '32,\n"log_level": 1 "gradient_clipping": 0,', "The value of 'log_level' takes"),
        ("0.0003", "1e999", "A number is too large"),
        (
            "32,",
            '32,\n"dump_state": False, "gradient_clipping": 0,',
            "The value of 'dump_state' takes in the key after it",
        ),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_broken_syntax_names_the_file_and_the_cause(read, old, new, message, newline):
    with pytest.raises(ValueError, match=rf"ds_config\.json: {message}"):
        read(CLEAN.replace(old, new).replace("\n", newline))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"stage": 3', '"stage": 3x', "zero_optimization.stage must be .* got '3x,'"),
        ('"AdamW"', "AdamW", "optimizer.type must be .* got 'AdamW,'"),
    ],
)
def test_a_value_that_parses_as_text_names_its_key(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new))


def test_only_a_file_needs_hjson():
    program = (
        "import sys; sys.modules['hjson'] = None; import zero_jax\n"
        "print(zero_jax.from_deepspeed({'train_batch_size': 64}).batch_size)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "64\n"


def test_punctuation_within_quotes_is_no_mistake(read):
    notes = (
        '{"_comment": "a, \\"b\\": {c} \\"d\\" // e", "tensorboard": {"job_name": "it\'s [1],"},'
    )
    assert set(read(notes + CLEAN[1:]).ignored) == {"_comment", "tensorboard"}


REFUSED = {
    "'stage' is given twice": CLEAN.replace('"stage": 3,', '"stage": 3,' * 2),
    "over 1 MB": CLEAN + " " * 1_000_000,
    "nested over 32 levels": '{"a":' * 40 + "1" + "}" * 40,
    "nested over 32 levels deep": "[" * 900_000,
    "should start an object": "[1, 2]",
    "is empty": " \n// Nothing.\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(read, message):
    with pytest.raises(ValueError, match=rf"ds_config\.json: .*{message}"):
        read(REFUSED[message])


FOREIGN_TEXT = [
    (
        "compute_environment: LOCAL_MACHINE\ndeepspeed_config:\n  offload_param_device: cpu\n"
        "  zero_stage: 3\ndowncast_bf16: 'no'\ntpu_env: []\n",
        "a config of Accelerate's.*no distributed_type",
    ),
    ("train_batch_size: 32\nzero_optimization:  # All.\n\n  stage: 3\n", "looks like YAML"),
    ("train_batch_size: 32\ntensorboard:\n  enabled: true\n  stage: 3\n", "looks like YAML"),
    ("---\ntrain_batch_size: 32\n", "looks like YAML"),
    ("train_batch_size: 32\ndatasets:\n- alpaca\n", "looks like YAML"),
    ("stage: sft\ngradient_accumulation_steps: 2\ndeepspeed: z3.json\n", "Pass 'z3.json'"),
    ("# Mine.\ntrain_batch_size = 32\n[zero_optimization]\nstage = 3\n", "looks like TOML"),
    ("[zero_optimization]\nstage = 3\n", "looks like TOML"),
]
FOREIGN = [
    ({"gradient_accumulation_steps": 2, "zero_stage": 3}, "a config of Accelerate's"),
    (
        {"model_type": "qwen", "hidden_size": 8, "vocab_size": 9, "bf16": True},
        "a model's config.json, not a DeepSpeed config",
    ),
    (
        {"train_batch_size": 8, "epoch": 1.0, "global_step": 9, "log_history": []},
        "3 of its 4 keys are unknown to DeepSpeed, such as 'epoch'",
    ),
    ({"stage": 3, "train_batch_size": 8}, "'stage' would be ignored"),
    ({"zero": {"stage": 3}, "train_batch_size": 8}, "'zero.stage' would be ignored"),
    ({"epochs": 3}, "not a DeepSpeed config"),
    ({"deepspeed": json.loads(CLEAN)}, "within 'deepspeed'. Pass that part"),
    ({"train_batch_size": 8, "a": [{"b": json.loads(CLEAN)}]}, r"within 'a\.0\.b'"),
    ({"fp16": {}, "engine": {"train_batch_size": 8}}, "train_batch_size is within 'engine'"),
    ({"train_batch_size": 8, "wandb": {"zero_optimization": {}}}, "check the braces"),
]


@pytest.mark.parametrize(("text", "message"), FOREIGN_TEXT)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_other_formats_are_refused_by_name(read, text, message, newline):
    with pytest.raises(ValueError, match=rf"ds_config\.json: .*{message}"):
        read(text.replace("\n", newline))


@pytest.mark.parametrize(("config", "message"), FOREIGN)
def test_the_settings_of_other_tools_are_refused(read, config, message):
    with pytest.raises(ValueError, match=message):
        read(json.dumps(config, indent=2))
    with pytest.raises(ValueError, match=message):
        read_settings(config, 8, {"train_micro_batch_size_per_gpu": 4})


def test_a_trainers_own_keys_may_stand_beside_deepspeeds():
    own = {f"layer_{i}": i for i in range(9)} | {"before": {"zero_optimization": {"stage": 1}}}
    settings = read_settings(json.loads(CLEAN) | own, 8)
    assert (settings.sharding.stage, set(settings.ignored)) == (3, set(own))
    assert read_settings({"train_batch_size": 8, "seed": 1, "name": "a"}, 8).batch.size == 8


def test_every_key_that_is_read_counts_as_deepspeeds(monkeypatch):
    asked = []
    monkeypatch.setattr(section.Section, "close", lambda self, **_: asked.append(self.names()))
    read_settings(json.loads(CLEAN), 8)
    assert set(asked[-1]) == {*keys.READ, *keys.IGNORED, *keys.REFUSED}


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
