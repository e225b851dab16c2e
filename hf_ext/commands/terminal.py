"""Show users' text on a terminal as text."""

from rich.console import Console

WIDEST = 100


def plain_console() -> Console:
    """Standard output, with nothing in a string read as markup or as an emoji's name."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDEST)
    return console
