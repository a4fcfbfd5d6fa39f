"""Reads the notebooks' cells. The cells that tests look up have names for ids."""

import json
import pathlib

ROOT = pathlib.Path(__file__).parents[2]
NOTEBOOKS = STAGES, FINETUNE, PLUS_PLUS, LONG = [
    ROOT / "notebooks" / f"{name}.ipynb"
    for name in ("1_zero_in_ten_minutes", "2_finetune", "3_zero_plus_plus", "4_long_sequences")
]


def sources(path, kind="code"):
    cells = json.loads(path.read_bytes())["cells"]
    return {cell["id"]: "".join(cell["source"]) for cell in cells if cell["cell_type"] == kind}


def replaced(source, old, new):
    assert source.count(old) == 1, f"{old!r} is not in this cell exactly once:\n{source}"
    return source.replace(old, new)
