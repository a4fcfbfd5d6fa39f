"""Recognizes text that is not prose. A model would learn their syntax."""

import collections
import contextlib
import csv
import io
import itertools
import re

import yaml  # type: ignore[import-untyped]

_MARKUP = {
    r"%PDF-": "a PDF file. Export its text",
    r"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    r"\A\s*\{\\rtf": "an RTF document. Export its text",
    r"(?is)\A\s*(<!--.*?-->\s*)?<(!doctype|html|\?xml)\b": "HTML or XML. Export its text",
    r"(.*\n){0,9}\[\[[\w.]+\]\]\n+ *\w+ *= ": "records in TOML. Export their text",
}
# Python's spelling counts too. The last string of a line may have been cut short.
_JSON_LINE = re.compile(
    r"""(?: [\s\[\]{},:] | -?\d[\d.eE+-]* | (?i: true | false | null | none | nan )
          | "(?:[^"\\]|\\.?)*+(?:"|$) | '(?:[^'\\]|\\.?)*+(?:'|$) )++""",
    re.VERBOSE,
)
# The start of a record, whatever follows: its quotes may be curly, or left unescaped.
_RECORD = re.compile(r'\{\s*["\u201c]\w+["\u201d]\s*:')
# The start of a record within a string, as JSON, Python or a spreadsheet quotes it.
_QUOTED_RECORD = re.compile(r"""b?["'][\\"]*+(?:[\[{](?:\s|\\+[nrt])*+)++\\*["']""")
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
_YAML_CHAT = re.compile(r"(.*\n){0,9}[ -]*(role|from): (system|user|human)$", re.MULTILINE)
_YAML_TITLE = re.compile(r"""((#.*\n|\n)*+.*\n){0,4}?(#.*\n|\n)*+ *(?=(-|["']?[\w-]+["']?:)\s)""")
_MOST_DAMAGED = 0.02  # The share of a YAML file's lines that may be something else.
_YAML_LINE = re.compile(r"""[ \t#'-]|["\w-]+:( |$)""")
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
    lines = [line.strip() for line in sample.split("\n")]
    if _is_most(list(filter(_QUOTED_RECORD.match, lines)), lines):
        return (
            "JSON encoded twice: each record is within a string. Decode it, as `jq -r .` does, "
            "then export the text of its records"
        )
    if _is_yaml(_FRONT_MATTER.sub("", sample)):
        return "YAML, such as a chat or a data set. Export the text of its records"
    for delimiter in ",;\t|":
        if _is_table(sample, delimiter):
            return f"a table (CSV) with {delimiter!r} between columns. Export the text of its rows"
    return next((kind for start, kind in _MARKUP.items() if re.match(start, sample)), None)


def is_json(text: str) -> bool:
    """Goes by lines, so that a damaged file counts and a book that quotes some JSON does not."""
    lines = [line.strip() for line in text[:_SAMPLE].split("\n")]
    data = [line for line in lines if _JSON_LINE.fullmatch(line) or _RECORD.match(line)]
    return _is_most(data, lines) and any(line.startswith(("{", "[")) for line in data)


def _is_most(some: list[str], lines: list[str]) -> bool:
    return 2 * sum(map(len, some)) > sum(map(len, lines))


def _is_yaml(text: str) -> bool:
    """Plays and lists parse as YAML too, so most of its mappings have to be records."""
    if _YAML_CHAT.match(text):
        return True
    # A title above the records would stop the scanner.
    if not (title := _YAML_TITLE.match(text)):
        return False
    text = text[title.end() :]
    lines = list(filter(None, text.split("\n")))
    if sum(not _YAML_LINE.match(line) for line in lines) > _MOST_DAMAGED * len(lines):
        return False
    mappings = _mappings(text)
    # Speakers come back within one document, and the fields of a record do not.
    outermost = re.findall(r"(?m)^(\w+):", text.partition("\n---")[0])
    if len(set(outermost)) < len(outermost):
        mappings = [keys for keys in mappings if keys[0].start_mark.column]
    names = [frozenset(key.value for key in keys) for keys in mappings]
    counts = collections.Counter(names)

    def is_record(keys: list[yaml.ScalarToken], fields: frozenset[str]) -> bool:
        # Speakers have capitals. So may fields, but those are nested, and not all in capitals.
        is_speaker = str.isupper if keys[0].start_mark.column else lambda x: x[:1].isupper()
        recurs = len(fields) > 1 and counts[fields] > 1 and not all(map(is_speaker, fields))
        return len(fields) == len(keys) and (recurs or any(map(_COLUMNS.fullmatch, fields)))

    return bool(mappings) and 2 * sum(map(is_record, mappings, names)) >= len(mappings)


def _mappings(text: str) -> list[list[yaml.ScalarToken]]:
    """The keys of each mapping, as far as the text is YAML: a sample ends anywhere."""
    found: list[list[yaml.ScalarToken]] = []
    unclosed = []
    printable = yaml.reader.Reader.NON_PRINTABLE.sub("", text)
    with contextlib.suppress(yaml.YAMLError):
        for before, token in itertools.pairwise(yaml.scan(printable)):
            if token.id in ("<block mapping start>", "<block sequence start>", "{", "["):
                found.append([])
                unclosed.append(found[-1])
            elif token.id in ("<block end>", "}", "]") and unclosed:
                unclosed.pop()
            elif (before.id, token.id) == ("?", "<scalar>") and unclosed:
                unclosed[-1].append(token)
    return list(filter(None, found))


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
