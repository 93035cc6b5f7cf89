"""Spreads the jobs of a run, a bench or an audit over cores and hosts, through pytest and pytest-xdist."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from dmagate.cell.work import BootJob, Job, Setup, Work, Workers
from dmagate.host import cache, commands, progress

T = TypeVar("T")


def gateway(destination: str) -> str:
    """Turn `[N*]SSH ARGUMENTS[//python=PATH]` into a description for pytest-xdist."""
    count, star, rest = destination.partition("*")
    count, rest = (count + star, rest) if count.isdigit() else ("", destination)
    python = "" if "//python=" in rest else "//python=python3"
    return f"{count}ssh={rest}{python}"


def dispatch(setup: Setup, jobs: Sequence[Job[T]], workers: Workers, deliver: Callable[[T], None]) -> None:
    """`deliver` gets each result as it comes."""
    if not jobs:
        return
    from dmagate.cell import controller  # pytest takes a while to load, and most commands run no job

    controller.run(Work(setup, jobs, cache.harness_key()), workers, deliver)


def boots(
    title: str, setup: Setup, functions: Sequence[Callable[[], T]], jobs: int | None, deliver: Callable[[T], None]
) -> None:
    """For functions that each boot a guest of their own."""
    done = count(1)
    with progress.step(title) as update:

        def counted(result: T) -> None:
            update(next(done), len(functions))
            deliver(result)

        work = [BootJob(str(number), function) for number, function in enumerate(functions)]
        dispatch(setup, work, Workers(jobs or commands.cores()), counted)
