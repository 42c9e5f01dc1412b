"""Tables and text for a terminal."""

import io
import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(
    titles: Sequence[object], rows: Iterable[Sequence[object]], numbers: bool = True
) -> Table:
    """With `numbers`, every column but the first is aligned to the right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(titles):
        made.add_column(
            str(title), justify="right" if numbers and index else "left", overflow="fold"
        )
    for row in rows:
        made.add_row(*(plain(str(cell)) for cell in row))
    return made


def as_text(table: Table) -> str:
    text, table.box = io.StringIO(), None
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def plain(text: str, style: str = "") -> Text:
    """Names come from the model, and must not steer the terminal."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text), style)
