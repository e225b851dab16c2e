"""Show users' text on a terminal as text."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from hf_ext.system.console import printable

WIDEST = 100


def plain_console() -> Console:
    """Standard output, with nothing in a string read as markup or as an emoji's name."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDEST)
    return console


def print_table(lines: list[list[str]]) -> None:
    """The first line has the headings."""
    headings, *rows = ([printable(cell) for cell in line] for line in lines)
    columns = (Column(title, justify="right" if i else "left", overflow="fold") for i, title in enumerate(headings))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    plain_console().print(table)
