"""Reads the code blocks of the manual."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", text(page))


def blocks(page, language):
    return [code for found, code in BLOCK.findall(text(page)) if found == language]


def commands(*pages):
    """The lines of the shell blocks, without their comments."""
    lines = (line for page in pages for code in blocks(page, "sh") for line in code.splitlines())
    return [command for line in lines if (command := line.partition("#")[0].strip())]
