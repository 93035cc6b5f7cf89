"""Standard streams that cannot fail, so that the state of a terminal or a pipe never changes a verdict."""

import io
import os
import select
import sys
from typing import Any

_errors: dict[int, OSError] = {}  # by descriptor


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            while (written := super().write(data)) is None:  # the descriptor does not block, and is full
                select.select([], [self], [])
            return written
        except OSError as error:
            _errors[self.fileno()] = error
            return len(data)


def forgiving(descriptor: int) -> io.BufferedWriter:
    return io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False))


def harden() -> None:
    # The next file to be opened would take a closed one's place, and get all that is printed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            forgiving(number), stream.encoding if stream else None, "backslashreplace", line_buffering=True
        )
        for number, stream in ((1, sys.stdout), (2, sys.stderr))
    )


def loss() -> OSError | None:
    """Why some of standard output did not arrive."""
    sys.stdout.flush()
    return _errors.get(1)
