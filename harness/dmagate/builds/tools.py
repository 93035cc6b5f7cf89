"""The programs that the guest of `check` and `shell` has in place of busybox's."""

from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import elf, foreign, initramfs, prebuilt, programs

# busybox's sh, env, timeout, xargs and taskset would start its own ip, whatever the PATH says.
NAMES = ("ip", "ethtool", "ping", "bash", "env", "timeout", "xargs", "taskset")


def packages() -> list[str]:
    return sorted({*map(programs.package_of, NAMES)})


def files(architecture: Architecture = X86_64) -> dict[str, Path]:
    """With their libraries, by their paths in the guest."""
    if architecture.native:
        return programs.files_of(NAMES)
    root, found = foreign.root_with(architecture, packages()), dict[str, Path]()
    for name in NAMES:
        program = programs.unpacked(name, root)
        found |= {f"bin/{name}": program} | elf.libraries_of(program, root)
    return found


def archive(architecture: Architecture) -> Path:
    if built := prebuilt.part(prebuilt.name_for("tools", architecture)):
        return built / initramfs.ARCHIVE
    return initramfs.archive_of(files(architecture))
