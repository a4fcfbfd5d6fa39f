"""Files that people pass as text to train on: some that are not prose, and some that are."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import corpus
import yaml

_BOOK = "It was late, and the lamps were out.\nNobody came.\n" * 30
_TURNS = [
    {"role": "user", "content": 'Why is it "late", then?\nTell me.'},
    {"role": "assistant", "content": "It's dark; the lamps are out."},
]
_CHATS = [{"messages": _TURNS, "id": i, "good": True} for i in range(20)]
_LINES = "".join(json.dumps(chat) + "\n" for chat in _CHATS)
_ALPACA = [{"instruction": "Say why.", "input": "", "output": _BOOK[:99]} for _ in range(20)]


def _yaml_chat(words):
    turns = [{"role": "user", "content": "Why: " * words}, _TURNS[1]]
    return yaml.dump([{"messages": turns}])


def _encoded(text, encode=json.dumps):
    return "".join(encode(line) + "\n" for line in text.splitlines())


def _table(header, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *(turn.values() for turn in _TURNS * 9)])
    return out.getvalue()


def _zip():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", _BOOK)
    return out.getvalue()


_TEXTUAL = {
    "chat.jsonl": (_LINES, "JSON"),
    "windows.jsonl": ("\r\n" + _LINES.replace("\n", "\r\n\r\n"), "JSON"),
    "titled.jsonl": ("# Exported chats\n" + _LINES, "JSON"),
    "one_line.json": (json.dumps(_CHATS * 100), "JSON"),
    "indented.json": (json.dumps({"data": _CHATS}, indent=2), "JSON"),
    "truncated.json": (json.dumps(_CHATS)[:-77], "JSON"),
    "pairs.json": (json.dumps([["Why?", "Because."]] * 20), "JSON"),
    "printed.txt": ("\n".join(map(repr, _CHATS)), "JSON"),
    "chat.csv": (_table(["role", "content"]), "CSV"),
    "chat.tsv": (_table(["who", "said"], delimiter="\t"), "CSV"),
    "excel.csv": (_table(["Who spoke", "Words"], delimiter=";", quoting=csv.QUOTE_ALL), "CSV"),
    "no_header.csv": (_table([]), "CSV"),
    "typed.csv": ("Prompt, Response\n" + "Hello, you, Hi\nWhy?, Because\n" * 9, "CSV"),
    "one_column.csv": ("text\n" + _BOOK, "CSV"),
    "chat.yaml": ("messages:\n" + "  - role: user\n    content: Why?\n" * 9, "YAML"),
    "long.yaml": (_yaml_chat(200) * 9, "YAML"),
    "longer_than_the_sample.yaml": (_yaml_chat(30_000), "YAML"),
    "alpaca.yaml": (yaml.dump(_ALPACA), "YAML"),
    "flow.yaml": (yaml.dump(_ALPACA, default_flow_style=None), "YAML"),
    "documents.yaml": (yaml.dump_all(_ALPACA, explicit_start=True), "YAML"),
    "by_id.yaml": (yaml.dump(dict(enumerate(_ALPACA))), "YAML"),
    "columns.yaml": (yaml.dump({"prompt": ["Why?"] * 9, "completion": ["So."] * 9}), "YAML"),
    "titled.yaml": ("Exported data\n\n" + yaml.dump(_ALPACA), "YAML"),
    "typed.yaml": ("- instruction: Say: why\n  output: |\n    It is late.\n" * 9, "YAML"),
    "other_fields.yaml": ("- Frage: Warum?\n  Antwort: Darum.\n" * 9, "YAML"),
    "chat.toml": ('[[messages]]\nrole = "user"\ncontent = "Why is it late?"\n' * 9, "TOML"),
    "twice.jsonl": (_encoded(_LINES), "JSON encoded twice"),
    "thrice.jsonl": (_encoded(_encoded(_LINES)), "JSON encoded twice"),
    "twice.json": (json.dumps(json.dumps(_CHATS, indent=2)), "JSON encoded twice"),
    "printed.jsonl": (_encoded(_LINES, repr), "JSON encoded twice"),
    "book.html": (f"<!DOCTYPE html>\n<p>{_BOOK}</p>", "HTML"),
    "book.rtf": ("{\\rtf1\\ansi " + _BOOK + "}", "RTF"),
    "book.pdf": (f"%PDF-1.4\n1 0 obj\nstream\n({_BOOK}) Tj\nendstream\n%%EOF\n", "PDF"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "LFS"),
}
# For each name, the bytes and a word for their kind.
NOT_PROSE = {name: (text.encode(), kind) for name, (text, kind) in _TEXTUAL.items()} | {
    "book.gz": (gzip.compress(_BOOK.encode()), "binary"),
    "book.bz2": (bz2.compress(_BOOK.encode()), "binary"),
    "book.xz": (lzma.compress(_BOOK.encode()), "binary"),
    "book.docx": (_zip(), "binary"),
    "book.tar": (tarfile.TarInfo("book.txt").tobuf(), "binary"),
    "chat.parquet": (b"PAR1\x15\x04\x15\x00" + _BOOK.encode() + b"PAR1", "binary"),
}
PROSE = {
    "reference": corpus.python_reference(),
    "footnotes": "[1] Smith, 1990.\n[2]\n" + _BOOK,
    "play": "[Enter HAMLET]\n" + "HAMLET: Words, words, words.\n" * 30,
    "dialogue": '"Who is there?"\n"Nobody."\n' * 30,
    "asides": '"[Aside] Who is there?"\n"Nobody."\n' * 30,
    "speakers": "ROMEO: Is the day so young?\nBENVOLIO: But new struck nine.\n" * 30,
    "speeches": "ROMEO:\n  Is the day so young?\n\nBENVOLIO:\n  But new struck nine.\n\n" * 30,
    "scenes": "Romeo: Is the day so young?\nBenvolio: But new struck nine.\n---\n" * 30,
    "transcript": "question: Why?\nanswer: One cause: it is late.\n" * 30,
    "list": "# Lamps\n\n" + "- It was late.\n  - Nobody came.\n" * 30,
    "glossary": "- input: what is read\n" + "- fix: a lamp\n- feat: a door\n" * 30,
    "front matter": "---\nrole: user\ntext: Lamps\n---\n" + "- It was late.\n" * 30,
    "quoted YAML": yaml.dump(_ALPACA[:2]) + "\n" + _BOOK,
    "reference with YAML": "# Lamps\n\n" + (yaml.dump(_ALPACA[:1]) + "It was late.\n" * 9) * 9,
    "code": "class Turn:\n    role: str\n    content: str\n\n" * 30,
    "verse": "The day is done, the night is near,\n" * 30,
    "greeting": "Hello, world\n" * 30,
    "indented": "\tIt was late.\n" * 30,
    "heading": "Question\n" + _BOOK,
    "tutorial": json.dumps(_CHATS[0]) + "\n" + _BOOK,
    "template": "<|im_start|>user\nWhy?<|im_end|>\n" * 30,
    "one line": _BOOK.replace("\n", " ") * 200,
}
