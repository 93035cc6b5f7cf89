"""Builds the guest's root file system: the agent, busybox, nft and iptables, and the kernel's modules.

Those programs are the host's, or Debian's for a guest of another architecture.
"""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import cross, elf, foreign, prebuilt
from dmagate.errors import SetupError
from dmagate.host import cache, commands, paths

AGENT = (paths.GUEST_KERNEL / "agent", paths.GUEST_KERNEL / "canary")
PROGRAMS = ("busybox", "nft", "xtables-nft-multi")
PACKAGES = ("busybox-static", "nftables", "iptables")
ARCHIVE = "root.cpio"


def with_libraries(program: Path, root: Path = Path("/"), searched: Sequence[Path] = ()) -> dict[str, Path]:
    """A program's files, by their paths in the guest. Libraries are sought under `root` and `searched` first."""
    # A program's own search path, such as fio's for Ceph's subfolder, leads to the host and not into `root`.
    folders = sorted({path.parent for path in root.glob("**/lib*.so*")}) if root != root.parent else []
    needed = elf.linked(program, [*folders, *searched, *elf.hosts_folders()])
    if loader := elf.loader_of(program):  # it has to lie where it is asked for, wherever the host has it
        needed[loader] = Path(loader) if Path(loader).is_file() else None
    if missing := [name for name, file in needed.items() if not file]:
        raise SetupError(f"{program} needs {', '.join(missing)}, which the host lacks")
    return {f"bin/{program.name}": program} | {
        str(file).removeprefix(str(root)).lstrip("/"): file for file in needed.values() if file
    }


def lay_out(files: Mapping[str, Path], root: Path) -> None:
    for inside, source in files.items():
        (root / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / inside)


def pack(root: Path, archive: Path) -> None:
    listing = "\0".join(sorted(str(path.relative_to(root)) for path in root.rglob("*"))).encode()
    command = ["cpio", "--create", "--null", "--format=newc", "--owner=0:0", "--reproducible", "--force-local"]
    commands.output([*command, "-O", archive], cwd=root, stdin=listing)


def libraries_for(program: Path, architecture: Architecture, searched: Sequence[Path] = ()) -> dict[str, Path]:
    """By their paths in a guest of that architecture."""
    if architecture.native:
        return {name: path for name, path in with_libraries(program, searched=searched).items() if path != program}
    if not elf.loader_of(program) and not elf.linked(program, []):
        return {}  # so that a script or a static program needs no mirror
    return elf.libraries_of(program, foreign.root_with(architecture, PACKAGES))


def _iptables_extensions(files: Mapping[str, Path], root: Path) -> dict[str, Path]:
    """iptables loads them from beside its library."""
    library = next(path for name, path in files.items() if "libxtables" in name).resolve()
    extensions = [library.parent / "xtables" / f"libxt_{name}.so" for name in ("standard", "string")]
    return {str(path.relative_to(root.resolve())): path for path in extensions}


def base_files(architecture: Architecture = X86_64) -> dict[str, Path]:
    """The files that every guest has, by their paths there."""
    root = Path("/") if architecture.native else foreign.root_with(architecture, PACKAGES)
    files: dict[str, Path] = {}
    for name in PROGRAMS:
        candidates = (root / folder / name for folder in ("bin", "sbin", "usr/bin", "usr/sbin"))
        program = Path(commands.tool(name)) if architecture.native else next(filter(Path.is_file, candidates))
        files |= {f"bin/{name}": program} | libraries_for(program, architecture)
    return files | _iptables_extensions(files, root)


def lay_out_base(files: Mapping[str, Path], root: Path, architecture: Architecture = X86_64) -> None:
    for folder in ("bin", "dev", "proc", "sys"):
        (root / folder).mkdir()
    lay_out(files, root)
    # Only the guest can ask a foreign busybox for its names, so the agent then has it make the rest.
    for applet in commands.output(["busybox", "--list"]).split() if architecture.native else ["sh"]:
        if not (root / "bin" / applet).exists():
            (root / "bin" / applet).symlink_to("busybox")
    flags = ["-static", "-s", "-O2", "-Wall", "-Wextra", "-Werror", f'-DPORT="/dev/{architecture.serial}1"']
    sources = sorted(file for folder in AGENT for file in folder.glob("*.c"))
    commands.output([cross.tool(architecture, "gcc"), *flags, "-o", root / "init", *sources])


def _base(architecture: Architecture) -> Path:
    if built := prebuilt.part(prebuilt.name_for("initramfs", architecture)):
        return built / ARCHIVE
    files = base_files(architecture)

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as root:
            lay_out_base(files, Path(root), architecture)
            pack(Path(root), folder / ARCHIVE)

    return cache.entry("initramfs", cache.key("base", *AGENT, *files, *files.values()), make) / ARCHIVE


def archive_of(files: Mapping[str, Path], *before: Path) -> Path:
    """It starts with the archives `before`. The kernel unpacks one after the other."""

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as root:
            lay_out(files, Path(root))
            pack(Path(root), archive := folder / ARCHIVE)
        archive.write_bytes(b"".join(each.read_bytes() for each in (*before, archive)))

    return cache.entry("initramfs", cache.key(*before, *files, *files.values()), make) / ARCHIVE


def build(
    given: Mapping[str, Path], more_programs: Sequence[str | Path] = (), architecture: Architecture = X86_64
) -> Path:
    """`given` has files by their paths in the guest, such as a kernel's modules."""
    base, files = _base(architecture), dict(given)
    for program in more_programs:
        files |= with_libraries(Path(commands.tool(str(program))))

    return archive_of(files, base)
