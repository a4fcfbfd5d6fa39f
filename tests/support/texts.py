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

_BOOK = "It was late, and the lamps were out.\nNobody came.\n" * 30
_TURNS = [
    {"role": "user", "content": 'Why is it "late", then?\nTell me.'},
    {"role": "assistant", "content": "It's dark; the lamps are out."},
]
_CHATS = [{"messages": _TURNS, "id": i, "good": True} for i in range(20)]
_LINES = "".join(json.dumps(chat) + "\n" for chat in _CHATS)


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
    "verse": "The day is done, the night is near,\n" * 30,
    "greeting": "Hello, world\n" * 30,
    "indented": "\tIt was late.\n" * 30,
    "heading": "Question\n" + _BOOK,
    "tutorial": json.dumps(_CHATS[0]) + "\n" + _BOOK,
    "template": "<|im_start|>user\nWhy?<|im_end|>\n" * 30,
    "one line": _BOOK.replace("\n", " ") * 200,
}
