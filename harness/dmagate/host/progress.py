"""Progress on standard error: live bars on a terminal, plain lines in a pipe."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

PIPE_INTERVAL = 30  # seconds between the lines that show that a long step is alive

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TextColumn("{task.fields[count]}"),
    TimeElapsedColumn(),
    console=console,
    transient=True,
    disable=not console.is_terminal,
)
_lock = threading.Lock()

Update = Callable[[int, int | None], None]


@contextmanager
def step(title: str) -> Iterator[Update]:
    """Show a step. Call the result with the work done so far, and the total if it is known."""
    started = shown = time.monotonic()

    def update(done: int, total: int | None) -> None:
        nonlocal shown
        count = f"{done}/{total}" if total else str(done)
        _bars.update(task, completed=done, total=total, count=count)
        if not console.is_terminal and time.monotonic() - shown > PIPE_INTERVAL:
            shown = time.monotonic()
            console.print(f"{title}: {count}")

    with _lock:
        task = _bars.add_task(title, total=None, count="")
        _bars.start()
    if not console.is_terminal:
        console.print(f"{title} ...")
    try:
        yield update
    finally:
        with _lock:
            _bars.remove_task(task)
            if not _bars.tasks and console.is_terminal:
                _bars.stop()
    if (seconds := time.monotonic() - started) > 5:
        console.print(f"{title}: done in {seconds:.0f} s")


@contextmanager
def paused() -> Iterator[None]:
    """Leave the terminal to somebody else."""
    if console.is_terminal:
        _bars.stop()
    yield
    _bars.start()
