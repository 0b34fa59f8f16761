"""Shows how far one long piece of work has come, such as scoring a file or writing an export."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

_LINE_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def progress_bar(verb: str, total_rows: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of rows that were just done.

    A terminal gets a bar on standard error, which is erased at the end. Elsewhere a line such as "Scored 10 of 50
    rows." is logged every 10 seconds, with `verb` as its first word.
    """
    console = Console(stderr=True, highlight=False, markup=False, emoji=False)
    if not console.is_interactive:
        yield _line_logger(verb, total_rows)
        return
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.completed:,} of {task.total:,} rows"),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=console, refresh_per_second=2, transient=True, redirect_stdout=False)
    task = bar.add_task(verb, total=total_rows)
    with bar:
        yield lambda rows: bar.advance(task, rows)


def _line_logger(verb: str, total_rows: int) -> Callable[[int], None]:
    done, last_line = 0, time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        done += rows
        if time.monotonic() - last_line > _LINE_SECONDS:
            log.info("%s %s of %s rows.", verb, f"{done:,}", f"{total_rows:,}")
            last_line = time.monotonic()

    return advance
