"""How a command ends, and with which exit code."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dmagate.errors import Inconclusive, NotApplicable, SetupError, UsageError
from dmagate.gate.cases import Exit
from dmagate.host import commands
from dmagate.reports.wording import plain


class Done(BaseException):
    """Ends a command with an exit code that was meant."""

    def __init__(self, code: int) -> None:
        self.code = code


def complain(message: object) -> None:
    print("dmagate:", plain(message, keep="\n\t"), file=sys.stderr)


def explain(error: BaseException) -> Exit:
    shortage = commands.memory_shortage()
    if isinstance(error, UsageError | SetupError | Inconclusive | NotApplicable | OSError):
        complain(error)
    elif isinstance(error, MemoryError):
        complain(f"out of memory. {shortage}".strip())
    elif shortage and isinstance(error, ImportError | RuntimeError | SystemError):  # no room for a library or a thread
        complain(f"{error!r}. {shortage}")
    elif not isinstance(error, KeyboardInterrupt):
        complain(f"crashed\n{''.join(traceback.format_exception(error))}")
    return Exit.USAGE if isinstance(error, UsageError) else Exit.CANNOT_JUDGE


@contextmanager
def failure_stands(code_so_far: Callable[[], Exit]) -> Iterator[None]:
    """Once the gate has failed, no trouble of the harness's changes that: the command goes on, to say so."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or code_so_far() is not Exit.FAILED:
            raise
        explain(error)
