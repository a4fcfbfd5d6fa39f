"""Shows results as tables in a terminal or a notebook, as stacked bars, and as JSON."""

import abc
import html
import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zero_jax._core import units


class Table(NamedTuple):
    """Rows of text under a title. `align` has "<" or ">" for each column."""

    title: str
    header: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, self.align, widths, strict=True))
            for row in rows
        ]
        return "\n".join([self.title, *(f"  {line}".rstrip() for line in lines)])

    def html(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"left" if a == "<" else "right"}">'
                f"{html.escape(cell)}</{tag}>"
                for cell, a in zip(row, self.align, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = line(self.header, "th") + "".join(line(row, "td") for row in self.rows)
        return f"<p><b>{html.escape(self.title)}</b></p><table>{body}</table>"


class Result(abc.ABC):
    """Something that prints as tables, plots as bars and converts to JSON."""

    @abc.abstractmethod
    def _sections(self) -> list[Table | str]:
        """Tables and paragraphs. A paragraph that starts with a space is code."""

    @abc.abstractmethod
    def _bars(self) -> tuple[dict[str, dict[str, int]], int | None]:
        """The bytes of each part of each bar, and the device's memory if it is known."""

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Returns the result as plain values. Sizes are in bytes."""

    def to_json(self) -> str:
        """Returns `to_dict()` as JSON."""
        return json.dumps(self.to_dict(), indent=2)

    def plot(self, ax: Any = None) -> Any:
        """Draws the memory of a device as stacked bars, and returns matplotlib's axes."""
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise ImportError(
                "Plots need matplotlib. Install it, or zero_jax's `plots` extra."
            ) from error
        bars, limit = self._bars()
        if ax is None:
            ax = plt.subplots(figsize=(9, 1.6 + 0.4 * len(bars)), layout="constrained")[1]
        largest = max(sum(parts.values()) for parts in bars.values())
        unit, name = units.unit(largest)
        left = [0.0] * len(bars)
        for part in dict.fromkeys(p for parts in bars.values() for p, n in parts.items() if n):
            widths = [parts.get(part, 0) / unit for parts in bars.values()]
            ax.barh(list(bars), widths, left=left, label=part)
            left = [a + b for a, b in zip(left, widths, strict=True)]
        if limit is not None and limit < 4 * largest:  # Any further, and it would squash the bars.
            ax.axvline(limit / unit, color="black", linestyle="--", label="device memory")
        ax.invert_yaxis()
        ax.set_xlabel(f"{name} on each device")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def __repr__(self) -> str:
        def text(section: Table | str) -> str:
            if isinstance(section, Table):
                return section.text()
            return section if section.startswith(" ") else textwrap.fill(section, 100)

        return "\n\n".join(map(text, self._sections()))

    def _repr_html_(self) -> str:
        def markup(section: Table | str) -> str:
            if isinstance(section, Table):
                return section.html()
            tag = "pre" if section.startswith(" ") else "p"
            return f"<{tag}>{html.escape(textwrap.dedent(section))}</{tag}>"

        return "".join(map(markup, self._sections()))


def by_axis(traffic: Mapping[str, int]) -> str:
    return (
        ", ".join(f"{units.size(n)} over {axis}" for axis, n in traffic.items() if n) or "nothing"
    )
