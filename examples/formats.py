"""Recognizes text that is not prose. A model would learn their syntax."""

import collections
import csv
import io
import re

_MARKUP = {
    r"%PDF-": "a PDF file. Export its text",
    r"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    r"\A\s*\{\\rtf": "an RTF document. Export its text",
    r"(?is)\A\s*(<!--.*?-->\s*)?<(!doctype|html|\?xml)\b": "HTML or XML. Export its text",
    r"(?m)\A(.*\n){0,9}[ -]*(role|from): (system|user|human)$": "a chat in YAML. Export its text",
}
# Python's spelling counts too. The last string of a line may have been cut short.
_JSON_LINE = re.compile(
    r"""(?: [\s\[\]{},:] | -?\d[\d.eE+-]* | (?i: true | false | null | none | nan )
          | "(?:[^"\\]|\\.?)*+(?:"|$) | '(?:[^'\\]|\\.?)*+(?:'|$) )++""",
    re.VERBOSE,
)
# The start of a record, whatever follows: its quotes may be curly, or left unescaped.
_RECORD = re.compile(r'\{\s*["\u201c]\w+["\u201d]\s*:')
_COLUMNS = re.compile(
    "role|content|messages?|conversations?|user|assistant|human|prompt|completion|instruction"
    "|input|output|response|question|answer|chosen|rejected|text"
)
_SAMPLE = 100_000  # Characters. A field of `csv` may be no longer than 131,072.


def of_text(text: str) -> str | None:
    """What a text is and what to do about it, unless it is prose."""
    sample = text[:_SAMPLE]
    if is_json(sample):
        return "JSON or JSON Lines, such as a chat or a data set. Export the text of its records"
    for delimiter in ",;\t|":
        if _is_table(sample, delimiter):
            return f"a table (CSV) with {delimiter!r} between columns. Export the text of its rows"
    return next((kind for start, kind in _MARKUP.items() if re.match(start, sample)), None)


def is_json(text: str) -> bool:
    """Goes by lines, so that a damaged file counts and a book that quotes some JSON does not."""
    lines = [line.strip() for line in text[:_SAMPLE].split("\n")]
    data = [line for line in lines if _JSON_LINE.fullmatch(line) or _RECORD.match(line)]
    mostly = 2 * sum(map(len, data)) > sum(map(len, lines))
    return mostly and any(line.startswith(("{", "[")) for line in data)


def _is_table(text: str, delimiter: str) -> bool:
    rows = [row for row in csv.reader(io.StringIO(text), delimiter=delimiter) if any(row)]
    if not rows:
        return False
    names = [name.strip().lower() if len(rows[0]) > 1 else name for name in rows[0]]
    if all(re.fullmatch(r"\w*", name) for name in names) and any(map(_COLUMNS.fullmatch, names)):
        return True
    if delimiter == "|":  # Chat templates are full of it, as in <|im_start|>.
        return False
    # Prose has a space after its commas, and not the same number of them on every line.
    tight = (row for row in rows if sum(map(bool, row)) > 1 and not row[1].startswith(" "))
    widths = collections.Counter(map(len, tight))
    return max(widths.values(), default=0) >= max(0.8 * len(rows), 3)
