"""Runs the host's programs."""

import atexit
import ctypes
import gc
import os
import platform
import re
import resource
import shutil
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from dmagate.errors import SetupError
from dmagate.host import cgroup, paths, progress

# The Debian package of each program that dmagate calls.
PACKAGES = {
    "addr2line": "binutils",
    "bc": "bc",
    "bison": "bison",
    "busybox": "busybox-static",
    "cpio": "cpio",
    "depmod": "kmod",
    "flex": "flex",
    "gcc": "gcc",
    "git": "git",
    "gpg": "gpg",
    "gpgv": "gpgv",
    "iasl": "acpica-tools",
    "lz4": "lz4",
    "make": "make",
    "modinfo": "kmod",
    "nft": "nftables",
    "ninja": "ninja-build",
    "objcopy": "binutils",
    "patch": "patch",
    "pkg-config": "pkg-config",
    "xtables-nft-multi": "iptables",
    "xz": "xz-utils",
    "zstd": "zstd",
}
FETCHERS = {"apt-get": "apt", "apt-cache": "apt", "dpkg-deb": "dpkg"}  # needed only for Debian's packages
HOME_SYSTEM = ("debian", "12")  # on which dmagate is developed and tested
PR_SET_PDEATHSIG = 1
JOB_MEMORY = 1 << 30  # a guest's 512 MiB, its QEMU and its worker
JOB_ADDRESSES = 2 << 30  # QEMU also reserves 1 GiB for the code that it translates

_libc = ctypes.CDLL(None)

Command = Sequence[str | Path]


def search_path() -> str:
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin", "/sbin"])


def find(name: str) -> str | None:
    """Among the host's own programs."""
    return shutil.which(name, path=search_path())


def tool(name: str) -> str:
    """The wheel's own copy, if it has one."""
    if path := shutil.which(name, path=paths.BUILT / "bin") or find(name):
        return path
    raise SetupError(f"{name} is not installed (Debian package: {(PACKAGES | FETCHERS).get(name, name)})")


def system() -> tuple[str, str]:
    """The distribution and its version, such as debian and 12."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return "", ""
    return release["ID"], release.get("VERSION_ID", "")


def cores() -> int:
    """How many guests or compilers can run at once."""
    return max(1, int(min(len(os.sched_getaffinity(0)), cgroup.cpus(), cgroup.memory() / JOB_MEMORY)))


def memory_shortage() -> str:
    """Nothing, unless a cap is so low that a guest may not fit. It is then "the cause; the fix"."""
    caps = [
        (resource.getrlimit(resource.RLIMIT_AS)[0], "ulimit -v", JOB_ADDRESSES),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], "ulimit -d", JOB_ADDRESSES),
        (cgroup.memory(), "its container or cgroup", JOB_MEMORY),
    ]
    for cap, setter, needed in caps:
        if 0 <= cap < needed:
            return f"dmagate's memory is capped at {int(cap) >> 20} MiB by {setter}; raise that to {needed >> 20} MiB"
    return ""


def collect_garbage_rarely() -> None:
    """Imports and symbol tables make many objects that last, and Python would search them all again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


@contextmanager
def lasting() -> Iterator[None]:
    """What is made here stays until the end, so the search for garbage leaves it out."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def die_with_parent(signum: int = signal.SIGKILL) -> None:
    _libc.prctl(PR_SET_PDEATHSIG, int(signum))


def output(command: Command, *, cwd: Path | None = None, stdin: bytes = b"") -> str:
    done = subprocess.run([tool(str(command[0])), *command[1:]], cwd=cwd, input=stdin, capture_output=True)
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise SetupError(f"{Path(command[0]).name} failed: {said}")
    return done.stdout.decode(errors="replace")


def logged(title: str, command: Command, *, cwd: Path, log: Path, env: Mapping[str, str]) -> None:
    """Run a long build command, showing ninja's count or else the number of lines printed."""
    last: deque[str] = deque(maxlen=30)
    with (
        progress.step(title) as update,
        log.open("w") as file,
        subprocess.Popen(
            [tool(str(command[0])), *command[1:]],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            preexec_fn=lambda: die_with_parent(signal.SIGTERM),
        ) as process,
    ):
        assert process.stdout
        try:
            for number, line in enumerate(process.stdout, 1):
                file.write(line)
                last.append(line)
                if count := re.match(r"\[(\d+)/(\d+)\]", line):
                    update(int(count[1]), int(count[2]))
                else:
                    update(number, None)
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise SetupError(f"{title} failed. The end of {log}:\n{''.join(last)}")
