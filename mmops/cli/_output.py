"""Tables and progress bars."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

Item = TypeVar("Item")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A file has no edge to wrap at.
    console.print(table)


def with_progress(items: Sequence[Item], labels: Sequence[str]) -> Generator[Item, None, None]:
    """Yield the items under a bar on stderr. It is drawn between items, so that no thread disturbs them."""
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(items))
        for done, (item, label) in enumerate(zip(items, labels, strict=True)):
            progress.update(task, completed=done, description=label, refresh=True)
            yield item
