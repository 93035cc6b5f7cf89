"""A program that a machine consists of: QEMU, or the standalone NIC."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Sequence

from dmagate.host import commands

MAX_LOG = 64 << 10


class Process(subprocess.Popen[bytes]):
    """The kernel kills it if this process dies, however that happens."""

    def __init__(self, name: str, command: Sequence[str], fds: Iterable[int]) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=list(fds),
            start_new_session=True,
            preexec_fn=commands.die_with_parent,
        )

    def log(self, limit: int = MAX_LOG) -> str:
        """The end of what it has printed."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), limit, max(0, size - limit)).decode(errors="replace")

    def failure(self) -> str:
        """Its last words, if it has failed."""
        if not self.poll():
            return ""
        said = f"{self.name}'s exit status was {self.returncode}. {self.log(500).strip()}".strip()
        return "\n".join(filter(None, [said, commands.memory_shortage()]))

    def close(self) -> None:
        self.kill()
        self.wait()
        self._log.close()
