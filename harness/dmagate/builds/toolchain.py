"""A compiler from a newer Debian, unpacked into the cache, for headers or guests that the host's own cannot serve.

It comes with its own C library. So do the programs in such headers, which are copied and pointed at it.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.host import cache, commands, progress
from dmagate.sources import debian

SUITES = ("trixie", "sid")  # the first that has the compiler is used
CROSS_SUITES = ("bookworm", *SUITES)
LIBRARIES = "usr/lib/x86_64-linux-gnu"
OLD_LIBRARIES = "lib/x86_64-linux-gnu"  # Debian 12's packages keep some here
LOADER = f"{LIBRARIES}/ld-linux-x86-64.so.2"


def is_program(path: Path) -> bool:
    """Whether it is one that the dynamic loader starts."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"\x7fELF") and b"/ld-linux-x86-64.so" in start


@dataclass(frozen=True)
class Toolchain:
    root: Path
    at: Path  # where the root's files are, which is elsewhere until they are whole

    def patchelf(self, *arguments: str | Path) -> None:
        commands.output([self.at / LOADER, "--library-path", self.at / LIBRARIES, self.at / "patchelf", *arguments])

    def adopt(self, program: Path) -> None:
        """Make a program use this C library."""
        folders = [Path(LIBRARIES), *(folder.relative_to(self.at) for folder in self.at.glob("usr/lib/llvm-*/lib"))]
        self.patchelf("--force-rpath", "--set-rpath", ":".join(str(self.root / each) for each in folders), program)
        self.patchelf("--set-interpreter", self.root / LOADER, program)

    @property
    def path(self) -> list[str]:
        return [str(self.root / "usr/bin")]


def prefix(architecture: Architecture) -> str:
    """Of the names of GNU's tools for it."""
    return f"{architecture.cpu}-linux-gnu-" if not architecture.native else ""


def fetch(family: str, major: int, architecture: Architecture = X86_64) -> Toolchain:
    """`family` is gcc or clang. Each clang serves every architecture."""
    packages = [f"{name}-{major}" for name in (("gcc",) if family == "gcc" else ("clang", "lld", "llvm"))]
    suites: tuple[str, ...] = SUITES
    if family == "gcc" and not architecture.native:
        packages = [f"gcc-{major}-{architecture.cpu}-linux-gnu", f"libc6-dev-{architecture.debian}-cross"]
        suites = CROSS_SUITES
    root = cache.root() / "toolchains" / f"{packages[0]}-{cache.key(str(cache.root()))}"  # its programs hold this path

    def make(folder: Path) -> None:
        with progress.step(f"fetching {packages[0]}, which the kernel needs"):
            debian.unpack_whole([*packages, "libdw1", "libssl3", "patchelf"], suites, folder)
            if (folder / OLD_LIBRARIES).is_dir():
                shutil.copytree(folder / OLD_LIBRARIES, folder / LIBRARIES, symlinks=True, dirs_exist_ok=True)
            shutil.move(folder / "usr/bin/patchelf", folder)
            tools = Toolchain(root, folder)
            for file in (each for each in cache.files_in(folder / "usr") if not each.is_symlink()):
                if re.match(r"lib(LLVM|clang).*\.so\.", file.name):
                    tools.patchelf("--remove-rpath", file)  # a library's own path would hide its program's
                elif ".so" not in file.name and is_program(file):
                    tools.adopt(file)

    cache.entry("toolchains", root.name, make)
    return Toolchain(root, root)
