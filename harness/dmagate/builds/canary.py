"""Builds the canary module against a kernel's build folder or headers, which it does not write to."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import elf, toolchain
from dmagate.builds.tree import environment
from dmagate.errors import SetupError
from dmagate.host import cache, commands, paths

SOURCE = paths.GUEST_KERNEL / "canary"
MODULE = "dmagate_canary.ko"
SETTINGS = "include/config/auto.conf"
COMPLAINT = re.compile(r"error|not found|No such file|denied|not installed|\*\*\*", re.I)


def compile_into(folder: Path, make: commands.Command, path: Sequence[str] = ()) -> None:
    """Programs are sought in `path` first."""
    with tempfile.TemporaryDirectory(prefix="dmagate-canary-") as name:
        scratch = Path(name)
        shutil.copytree(SOURCE, scratch, dirs_exist_ok=True)
        commands.logged(
            "building the canary module",
            [*make, f"M={scratch}", "modules"],
            cwd=scratch,
            log=folder / "canary.log",
            env=environment(scratch) | {"PATH": os.pathsep.join([*path, commands.search_path()]), "LC_ALL": "C"},
        )
        shutil.copy(scratch / MODULE, folder)


@dataclass(frozen=True)
class Compiler:
    family: str
    major: int
    architecture: Architecture

    def __str__(self) -> str:
        return f"{self.program}-{self.major}"

    @property
    def program(self) -> str:
        return toolchain.prefix(self.architecture) * (self.family == "gcc") + self.family

    def variables(self, *, exact: bool) -> list[str]:
        """Debian's headers name their own compiler, which this overrides."""
        suffix = f"-{self.major}" if exact else ""
        found = [f"CC={self.program}{suffix}", *([f"LLVM={suffix or 1}"] if self.family == "clang" else [])]
        if prefix := toolchain.prefix(self.architecture):
            found += [f"ARCH={self.architecture.kbuild}", f"CROSS_COMPILE={prefix}"]
        return found


def _compiler_of(settings: str, architecture: Architecture) -> Compiler:
    found = re.search(r"^CONFIG_(GCC|CLANG)_VERSION=(\d{1,3})\d{4}$", settings, re.M)
    if not found:
        raise SetupError(f"its {SETTINGS} names no compiler; give headers that can build a module")
    return Compiler(found[1].lower(), int(found[2]), architecture)


def _make(headers: Path, objects: Path) -> list[str]:
    # Debian's Makefile includes the shared headers by the path that they have when installed.
    included = re.search(r"^include /usr/src/(\S+)/Makefile", (headers / "Makefile").read_text(errors="replace"), re.M)
    common = headers.resolve().parent / included[1] if included else None
    if included and common and not common.is_dir() and not Path("/usr/src", included[1]).is_dir():
        raise SetupError(f"they include {included[1]}; add that package with --kernel")
    where = ["-C", str(common), f"O={objects}"] if common and common.is_dir() else ["-C", str(objects)]
    return ["make", *where, "CONFIG_DEBUG_INFO_BTF_MODULES="]  # which would need the kernel's own pahole


def _with_toolchain(folder: Path, headers: Path, compiler: Compiler) -> None:
    tools = toolchain.fetch(compiler.family, compiler.major, compiler.architecture)

    def take(source: str, target: str) -> None:
        if Path(source).is_file() and toolchain.is_program(Path(source)):
            shutil.copyfile(source, target)
            Path(target).chmod(0o755)
            tools.adopt(Path(target))
        else:
            Path(target).symlink_to(source)

    with tempfile.TemporaryDirectory(prefix="dmagate-headers-") as name:
        for entry in headers.iterdir():
            if entry.name in ("scripts", "tools") and entry.is_dir():
                shutil.copytree(entry.resolve(), Path(name, entry.name), copy_function=take)
            else:
                Path(name, entry.name).symlink_to(entry)
        compile_into(folder, [*_make(headers, Path(name)), *compiler.variables(exact=True)], tools.path)


def _cause(error: Exception) -> str:
    first, *log = str(error).splitlines()
    return next(filter(COMPLAINT.search, log), first).strip()[:300]


def _host_has(compiler: Compiler) -> bool:
    """That compiler, or a later one."""
    found = filter(None, (commands.find(name) for name in (str(compiler), compiler.program)))
    return any(int(commands.output([each, "-dumpversion"]).split(".")[0]) >= compiler.major for each in found)


def _require_host_programs(headers: Path) -> None:
    """Headers bring Kbuild's helpers, built for the machine on which their modules were meant to be built."""
    fixdep = headers / "scripts/basic/fixdep"
    if fixdep.is_file() and elf.machine_of(fixdep) not in (None, X86_64.elf_machine):
        raise SetupError(
            f"their scripts do not run on {X86_64.name}; give the linux-kbuild package for {X86_64.debian}, "
            "or the folder of a cross build"
        )


def _build(folder: Path, headers: Path, architecture: Architecture) -> None:
    compiler = _compiler_of((headers / SETTINGS).read_text(errors="replace"), architecture)
    if (headers / "scripts").is_symlink() and not (headers / "scripts").exists():
        raise SetupError(f"{(headers / 'scripts').readlink()} is missing; add the linux-kbuild package with --kernel")
    _require_host_programs(headers)
    make = _make(headers, headers)
    exact = bool(commands.find(str(compiler)))
    try:
        compile_into(folder, [*make, *compiler.variables(exact=exact)])
    except SetupError as error:
        if _host_has(compiler) and "GLIBC_" not in str(error):
            raise SetupError(f"{_cause(error)}; give headers that can build a module") from error
        try:
            _with_toolchain(folder, headers, compiler)
        except SetupError as later:
            raise SetupError(f"{_cause(later)}; run where {compiler} and these headers are installed") from later


def for_headers(headers: Path, sha256: str, architecture: Architecture = X86_64) -> Path:
    """`sha256` is the kernel image's."""
    try:
        name = cache.key(sha256, SOURCE, *filter(Path.is_file, [headers / SETTINGS, headers / "Module.symvers"]))
        return cache.entry("canary", name, lambda folder: _build(folder, headers, architecture)) / MODULE
    except (SetupError, FileNotFoundError, shutil.Error) as error:
        raise SetupError(f"it cannot be built against {headers.name}: {error}") from error
