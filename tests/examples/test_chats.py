"""From JSON Lines to packed rows: templates, targets, and what is refused. No model runs."""

import argparse
import json

import chats
import corpus
import dpo
import numpy as np
import packing
import pytest
import training_data
from chat_template import Template
from pretrained import ModelError, Pretrained
from tiny_llama import CHATS, END, TEMPLATE, turns, write_chat_model, write_lines

SYSTEM = {"role": "system", "content": "Be brief"}
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "x": "\u00e9"}]}
RESULT = {"role": "tool", "content": "7"}
# As Qwen3's: only the last turn keeps its reasoning.
REASONING = TEMPLATE.replace(
    "message.content", "(message.content if loop.last else message.content.split('</t>')[-1])"
)
# As Mistral's: the system's words join the user's, and only while those are the last.
MOVING_SYSTEM = """\
{{ bos_token }}{% for x in messages if x.role != 'system' %}
  {% if x.role == 'assistant' %} {{ x.content + eos_token }}{% continue %}{% endif %}
({{ messages[0].content + ': ' if loop.last and messages[0].role == 'system' }}{{ x.content }})
{%- endfor %}"""
WITH_TOOLS = "{{ tools | tojson if tools }}" + TEMPLATE.replace(
    "message.content", "(message.tool_calls | tojson if message.tool_calls else message.content)"
)


@pytest.fixture
def encoder(tmp_path):
    def encoder(template=TEMPLATE, raw=False):
        write_chat_model(tmp_path / "tiny", template)
        tokenizer = Pretrained.open(str(tmp_path / "tiny")).tokenizer
        return chats.Encoder(tokenizer, Template.of(tokenizer), raw)

    return encoder


def shown(encoder, documents):
    """Each document's text, with its targets between bars, and short names for the markup."""
    found = []
    for tokens, is_target in documents:
        parts = np.split(tokens, np.flatnonzero(np.diff(is_target, prepend=False, append=False)))
        text = "|".join(map(encoder.tokenizer.decode, parts))
        found.append(text.replace("<|start|>", "<").replace(END, ">").replace("<|begin|>", "^"))
    return found


ONE_TURN = ["<user\nQ>\n<assistant\n|A>|"]
FIRST_UNTRAINED = ["<user\nQ>\n<assistant\nA>\n<user\nR>\n<assistant\n|B>|"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": turns("Q", "A"), "id": 3, "prompt": "Q"}, ONE_TURN),
        ({"messages": turns("Q", "A", "unanswered")}, ONE_TURN),
        ({"messages": turns([{"type": "text", "text": "Q"}], "A"), "tools": None}, ONE_TURN),
        ({"prompt": "Q", "completion": "A"}, ONE_TURN),
        ({"prompt": turns("Q"), "completion": turns("Q", "A")[1:]}, ONE_TURN),
        (
            {"messages": [SYSTEM, *turns("Q", "A", "R", "B")]},
            ["<system\nBe brief>\n<user\nQ>\n<assistant\n|A>|\n<user\nR>\n<assistant\n|B>|"],
        ),
        ({"prompt": turns("Q", "A", "R"), "completion": "B"}, FIRST_UNTRAINED),
        (
            {"messages": [x | {"weight": i // 2} for i, x in enumerate(turns("Q", "A", "R", "B"))]},
            FIRST_UNTRAINED,
        ),
        # The reply's words are in the prompt too, and so is what looks like its header.
        (
            {"messages": turns("assistant\nA", "A")},
            ["<user\nassistant\nA>\n<assistant\n|A>|"],
        ),
        ({"messages": turns("Q", "\nA")}, ["<user\nQ>\n<assistant|\n\nA>|"]),  # One token.
        ({"text": "All of it"}, ["^|All of it>|"]),
    ],
)
def test_only_the_assistants_tokens_and_the_end_of_its_turn_are_targets(encoder, record, expected):
    chatml = encoder()
    assert shown(chatml, chatml.example(record)) == expected


@pytest.mark.parametrize("options", [{"raw": True}, {"template": None}], ids=str)
def test_strings_without_a_template_are_joined_and_ended(encoder, options):
    plain = encoder(**options)
    for completion in (" blue", " blue" + END):
        record = {"prompt": "Sky is", "completion": completion}
        assert shown(plain, plain.example(record)) == ["^Sky is| blue>|"]


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (
            REASONING,
            {"messages": turns("Q", "hm</t>A", "R", "B", "S", "ah</t>C")},
            [
                "<user\nQ>\n<assistant\n|hm</t>A>|",
                "<user\nQ>\n<assistant\nA>\n<user\nR>\n<assistant\n|B>|\n"
                "<user\nS>\n<assistant\n|ah</t>C>|",
            ],
        ),
        (MOVING_SYSTEM, {"messages": turns("Q", "A", "R", "B")}, ["^(Q)| A>|(R)| B>|"]),
        (
            MOVING_SYSTEM,
            {"messages": [SYSTEM, *turns("Q", "A", "R", "B")]},
            ["^(Be brief: Q)| A>|", "^(Q) A>(Be brief: R)| B>|"],
        ),
        (
            WITH_TOOLS,
            {"messages": [*turns("Q"), CALL, RESULT, turns("Q", "A")[1]], "tools": '["f"]'},
            [
                '["f"]<user\nQ>\n<assistant\n|[{"name": "f", "x": "\u00e9"}]>|\n'
                "<tool\n7>\n<assistant\n|A>|"
            ],
        ),
        # As Llama 3's first one, it prompts whether or not it is asked to.
        (TEMPLATE.replace("add_generation_prompt", "true"), {"messages": turns("Q", "A")}, None),
        (
            "{% generation %}{{ style }}{{ strftime_now('%%') }}{% endgeneration %}" + TEMPLATE,
            {"messages": turns("Q", "A"), "chat_template_kwargs": {"style": "!"}},
            ["!%" + ONE_TURN[0]],
        ),
        ([{"name": "default", "template": TEMPLATE}], {"messages": turns("Q", "A")}, None),
    ],
    ids=["reasoning", "no header", "moving system", "tools", "always prompts", "globals", "named"],
)
def test_each_reply_follows_what_the_model_would_be_prompted_with(
    encoder, template, record, expected
):
    own = encoder(template)
    assert shown(own, own.example(record)) == (expected or ONE_TURN)


def test_a_template_file_overrules_the_tokenizers_config_however_it_was_saved(encoder, tmp_path):
    (tmp_path / "tiny").mkdir()
    windows = TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "tiny/chat_template.jinja").write_bytes(windows)
    own = encoder(MOVING_SYSTEM)
    assert shown(own, own.example({"messages": turns("Q", "A")})) == ONE_TURN


def test_a_damaged_template_is_named(encoder):
    with pytest.raises(ModelError, match=r"chat template in .*tokenizer_config\.json"):
        encoder("{% for %}")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, turns("Q", "A"), "the model has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", turns("Q", "A"), "it: Roles must"),
        ("{{ messages.clear() }}", turns("Q", "A"), "refuses it: .*unsafe"),
        (TEMPLATE.replace("assistant\n", "assistant\n<t>"), turns("Q", "A"), "ends in .*<t>"),
        (REASONING.replace("if loop.last", "if false"), turns("Q", "hm</t>A"), "such as 'hm'"),
        (TEMPLATE, [*turns("Q"), CALL], "has tool calls, which the chat template leaves out"),
        (
            TEMPLATE.replace("in messages", "in messages if message.role != 'system'"),
            [SYSTEM, *turns("Q", "A")],
            "has system messages, which",
        ),
    ],
)
def test_what_a_template_would_get_wrong_is_refused(encoder, template, messages, message):
    with pytest.raises(chats.ChatError, match=message):
        encoder(template).example({"messages": messages})


A, B = turns("Q", "A")[1:], turns("Q", "B")[1:]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": turns("Q"), "chosen": A, "rejected": B},
        {"prompt": "Q", "chosen": A, "rejected": B},
        {"chosen": turns("Q", "A"), "rejected": turns("Q", "B")},
        {"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B")},
        {"prompt": turns("Q"), "chosen": turns("Q", "A"), "rejected": turns("Q", "B")},
    ],
)
def test_every_spelling_of_a_preference_gives_the_same_pair(encoder, record):
    chatml = encoder()
    chosen, rejected = (shown(chatml, side) for side in chatml.preference(record))
    assert (chosen, rejected) == (ONE_TURN, [ONE_TURN[0].replace("A", "B")])


def test_turns_that_both_answers_share_are_no_targets(encoder):
    chatml = encoder()
    record = {"chosen": turns("Q", "A", "R", "B"), "rejected": turns("Q", "A", "R", "C")}
    assert shown(chatml, chatml.preference(record)[0]) == FIRST_UNTRAINED


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, 'expected "chosen" and "rejected"'),
        ({"chosen": "A", "rejected": "B"}, 'has no "prompt"'),
        ({"chosen": turns("Q", "A"), "rejected": turns("R", "B")}, "not start with the same"),
        ({"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}, '"system" field would be'),
    ],
)
def test_a_bad_preference_is_refused(encoder, record, message):
    with pytest.raises(chats.ChatError, match=message):
        encoder().preference(record)


def test_a_pair_that_is_too_long_is_left_out_and_named(encoder, capsys):
    records = ({"prompt": "Q", "chosen": "A", "rejected": "B" * n} for n in (1, 30, 2))
    pairs = dict(enumerate(map(encoder().preference, records), 1))
    kept, length = dpo.fitting(pairs, 32)
    assert ([id(x) for x in kept], length) == ([id(pairs[1]), id(pairs[3])], 33)
    assert "1 pairs are too long, the first on line 2" in capsys.readouterr().out
    with pytest.raises(ValueError, match="The longest needs --context 50"):
        dpo.fitting(pairs, 8)


@pytest.fixture
def read(tmp_path):
    write_chat_model(tmp_path / "tiny")
    source = Pretrained.open(str(tmp_path / "tiny"))

    def read(data, name="chats.txt", encoding=None, context=None):
        file = tmp_path / name
        file.write_bytes(data) if isinstance(data, bytes) else write_lines(file, data)
        options = {"batch": 2, "seed": 0, "steps": 9, "raw": False, "chat_template": None}
        args = argparse.Namespace(text=file, context=context, **options)
        return training_data.read(corpus.decoded(file, encoding), source, args)

    return read


RECORDS = [{"messages": turns("caf\u00e9\u2028  \n", "oui")}, *CHATS]
LINES = "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in RECORDS)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (LINES.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (("\n" + LINES.replace("\n", " \n\t\n\n")).encode(), None),
        (LINES.replace("\u00e9", "e\u0301").replace("\u2028 ", "\u2028\xa0").encode(), None),
        (LINES.rstrip("\n").encode(), None),
        (LINES.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    ],
    ids=["windows", "blank lines", "unseen", "no last line end", "utf-16"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, data, encoding):
    clean, other = read(RECORDS), read(data, encoding=encoding)
    assert (other.identity, other.summary) == (clean.identity, clean.summary)
    np.testing.assert_equal(*([x.validation, [*map(x.batch, range(9))]] for x in (other, clean)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "this is not JSON. Expecting value at column 15"),
        ('{"prompt": "Say "hi"", "completion": "hi"}', "this is not JSON.* column 18"),
        ('{"prompt": "Q", "completion": "A"},', "this is not JSON. Extra data"),
        ('{"prompt": "Q", "completion": "\\ud83d"}', "'.ud83d' is half of a character"),
        ('{"prompt": "Q", "prompt": "R", "completion": "A"}', 'an object has "prompt" twice'),
        (turns("Q", "A"), "this is an array"),
        ('"Q"', "expected an object"),
        ({"conversations": []}, r'expected one of .* fields \["conversations"\]'),
        ({"prompt": "Q", "completion": None}, r'expected one of .* fields \["prompt"\]'),
        ({"messages": "Q"}, '"messages" should be a list of messages, got "Q"'),
        ({"messages": [{"role": "human", "content": "Q"}]}, 'message 1 .* needs a "role"'),
        ({"messages": turns("Q", 4)}, 'message 2 .* needs text as its "content", got 4'),
        ({"messages": turns([{"type": "image"}], "A")}, "message 1 .* needs text"),
        ({"messages": turns("Q", " ")}, "message 2 .* is empty"),
        ({"messages": turns("Q")}, "the assistant has no turn"),
        ({"messages": A}, "the assistant speaks first"),
        ({"messages": [*turns("Q"), A[0] | {"weight": 0.5}]}, 'message 2 .* "weight" 0.5'),
        ({"messages": turns("Q", "A"), "tools": ["f"]}, "it has tools, which the chat template"),
        ({"prompt": "<|start|>user", "completion": "A"}, "the prompt has .* Pass --raw"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, message):
    line = line if isinstance(line, str) else json.dumps(line)
    with pytest.raises(corpus.CorpusError, match=rf"chats\.txt, line 3: {message}"):
        read(f"{json.dumps(CHATS[0])}\r\n\r\n{line}\r\n".encode())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chats.txt", LINES.replace('"', "\u201d").replace("{\u201d", "{\u201c")),
        ("chats.txt", json.dumps(CHATS, indent=2)),
        ("chats.jsonl", "Q: Why?\nA: Because.\n" * 99),
    ],
    ids=["curly quotes", "indented", "by its name"],
)
def test_damaged_chats_are_not_taken_for_prose(read, name, text):
    with pytest.raises(corpus.CorpusError, match=r"line 1: this is (not JSON|an array)"):
        read(text.encode(), name)


def test_long_chats_widen_the_rows_or_are_cut_and_named(read):
    records = [*CHATS[:9], {"messages": turns("Q" * 200, "A")}, {"messages": turns("Q", "A" * 200)}]
    assert (whole := read(records)).context == 256 and "cut" not in whole.summary
    note = "2 records were cut, the first on line 10, and 1 of them left out"
    assert note in read(records, context=100).summary
    with pytest.raises(corpus.CorpusError, match=r"Only 0 of the records .* --context 220"):
        read(records, context=8)


def documents_in(rows):
    for tokens, positions in zip(rows["tokens"], rows["positions"], strict=True):
        parts = np.split(tokens, np.flatnonzero(positions == 0))
        yield from (tuple(x) for x in parts if len(x) > 1)


def test_each_pass_has_every_chat_once_but_those_held_out(read, encoder):
    records = [{"messages": turns(f"{i:02}", "A" * 38)} for i in range(40)]  # Two in a row.
    data, chatml = read(records), encoder()
    expected = [tuple(chatml.example(x)[0].tokens) for x in records]
    first, second = (
        [x for step in steps for x in documents_in(data.batch(step))]
        for steps in (range(9), range(9, 18))
    )
    assert sorted(first) == sorted(second) == sorted(expected[:36]) and first != second
    assert sorted(x for rows in data.validation for x in documents_in(rows)) == expected[36:]


def test_packing_leaves_little_padding():
    lengths = np.random.default_rng(0).integers(2, 100, 500)
    rows = packing.pack([packing.Document(np.ones(n), np.ones(n, bool)) for n in lengths], 128)
    arrays = packing.arrays(rows, 128)
    assert arrays["tokens"].sum() == lengths.sum() > 0.98 * arrays["tokens"].size
    assert arrays["is_target"].sum() == (lengths - 1).sum()
