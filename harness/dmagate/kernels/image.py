"""Tells which architecture a kernel image is for, and reads it."""

from pathlib import Path

from dmagate.architectures import ARCHITECTURES, Architecture
from dmagate.errors import UsageError

BOOTABLE = "an x86-64 bzImage, or an arm64 Image, Image.gz or vmlinuz.efi"
# (offset, magic, what the file is)
NOT_BOOTABLE = (
    (0x38, b"RSC\x05", "a kernel for RISC-V"),
    (0x24, b"\x18\x28\x6f\x01", "a kernel for 32-bit Arm"),
    (0x04, b"zimg", "an EFI zboot kernel for another architecture"),
    (0x00, b"\x7fELF", "an ELF file"),
)


def _recognise(path: Path) -> Architecture | None:
    with path.open("rb") as file:
        header = file.read(0x10000)
    if found := next((each for each in ARCHITECTURES.values() if each.is_image(header)), None):
        return found
    for offset, magic, what in NOT_BOOTABLE:
        if header.startswith(magic, offset):
            raise UsageError(f"{path} is {what}; dmagate boots {BOOTABLE}")
    return None


def is_image(path: Path) -> bool:
    """Raises if the file is a kind of kernel that dmagate does not boot."""
    return _recognise(path) is not None


def architecture_of(path: Path) -> Architecture:
    if not (found := _recognise(path)):
        raise UsageError(f"{path} is not {BOOTABLE}")
    return found


def release_of(path: Path) -> str:
    return architecture_of(path).read_image(path).version.release
