"""Picks the modules that a guest needs out of a kernel's, in the order in which they load."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import cross, elf
from dmagate.errors import SetupError, UsageError
from dmagate.host import cache, commands, progress

SUFFIXES = (".ko", ".ko.xz", ".ko.zst", ".ko.gz")
INDEX = "index.json"
WHOLE = "debug"  # the folder of the modules as they were before they were stripped
SIGNATURE = b"~Module signature appended~\n"
MAX_BYTES = 64 << 20  # the guest holds them twice while it boots


def _plain_name(module: Path) -> str:
    return module.name.partition(".ko")[0] + ".ko"


def expand(module: Path, target: Path) -> None:
    if module.suffix == ".ko":
        shutil.copyfile(module, target)
    else:
        program = commands.tool({".gz": "gzip", ".xz": "xz", ".zst": "zstd"}[module.suffix])
        with module.open("rb") as packed, target.open("wb") as plain:
            if subprocess.run([program, "-dq"], stdin=packed, stdout=plain).returncode:
                raise UsageError(f"cannot decompress the module {module.resolve()}")


def _check_release(module: Path, release: str) -> None:
    try:
        built_for = commands.output(["modinfo", "--field=vermagic", module]).partition(" ")[0]
    except SetupError as error:
        raise UsageError(f"{module.name} is not a kernel module: {error}") from error
    if built_for != release:
        raise UsageError(f"the modules are of another build: {module.name} is for {built_for}, not {release}")


def unsigned(folder: Path) -> list[str]:
    return [module.name for module in sorted(folder.glob("*.ko")) if not module.read_bytes().endswith(SIGNATURE)]


def _size(folder: Path) -> int:
    return sum(module.stat().st_size for module in folder.glob("*.ko"))


def _slim(folder: Path, signed: str, architecture: Architecture) -> None:
    """Debug information can overflow the guest's memory. Stripping it drops a signature, so that comes last."""
    (folder / WHOLE).mkdir()
    first = [folder / name for name in unsigned(folder)]
    for group in (first, {*folder.glob("*.ko")} - {*first})[: 2 - bool(signed)]:
        for module in group:
            if b".debug_info\0" in module.read_bytes():
                whole = module.rename(folder / WHOLE / module.name)
                commands.output([cross.tool(architecture, "objcopy"), "--strip-debug", whole, module])
        if _size(folder) <= MAX_BYTES:
            return
    raise UsageError(
        f"the modules that a guest needs take {_size(folder) >> 20} MiB, and it has room for {MAX_BYTES >> 20}"
        + f". With {signed}, install them with INSTALL_MOD_STRIP=1, which strips before it signs." * bool(signed)
    )


def _select(files: Sequence[Path], release: str, wanted: Sequence[str], into: Path) -> None:
    with progress.step("resolving modules"), tempfile.TemporaryDirectory(prefix="dmagate-") as root:
        stage = Path(root, "lib/modules", release)
        stage.mkdir(parents=True)
        by_rank = sorted(files, key=lambda file: "updates" in file.parts)  # as depmod ranks them
        for file in {_plain_name(file): file for file in by_rank}.values():
            if file.suffix == ".gz":  # Debian's kmod is built without zlib
                expand(file, stage / _plain_name(file))
            else:
                (stage / file.name).symlink_to(file)
        _check_release(min(stage.iterdir()), release)
        commands.output(["depmod", "--basedir", root, "--config", "/dev/null", release])

        index: dict[str, list[str]] = {}
        for name in wanted:
            probe = ["modprobe", "--config", "/dev/null", "--dirname", root, "--set-version", release]
            try:
                lines = commands.output([*probe, "--show-depends", name]).splitlines()
            except SetupError:
                continue  # built in or absent; the guest finds out which
            needed = [Path(line.removeprefix("insmod ").strip()) for line in lines if line.startswith("insmod")]
            index[name] = list(dict.fromkeys(map(_plain_name, needed)))
            for module in needed:
                _check_release(module, release)
                expand(module, into / _plain_name(module))
    (into / INDEX).write_text(json.dumps(index))


def _stamp(file: Path) -> str:
    """depmod would pass over a file that it cannot read, and the driver would seem to be absent."""
    if not file.is_file():
        raise UsageError(f"the module {file} is a link to {os.path.realpath(file)}, which is not a file")
    with file.open("rb") as opened:
        return f"{file} {(stat := os.fstat(opened.fileno())).st_size} {stat.st_mtime_ns}"


def select(
    files: Sequence[Path], release: str, wanted: Sequence[str], signed: str = "", architecture: Architecture = X86_64
) -> Path:
    """Return a folder of uncompressed modules, with an index of those that each wanted name needs.

    `signed` is the kernel's option that demands signatures, if it has one.
    """

    def make(folder: Path) -> None:
        _select(files, release, wanted, folder)
        for module in folder.glob("*.ko"):
            if elf.machine_of(module) != architecture.elf_machine:
                raise UsageError(f"the modules are of another build: {module.name} is not for {architecture.name}")
        _slim(folder, signed, architecture)

    return cache.entry(
        "modules", cache.key(release, architecture.name, WHOLE, signed, *wanted, *map(_stamp, files)), make
    )
