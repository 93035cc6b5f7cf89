"""Reads an arm64 Image (Documentation/arch/arm64/booting.rst): plain, in gzip, or in an EFI zboot program."""

import re
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import pefile

from dmagate.architectures import packing
from dmagate.architectures.base import Image, Version, checked_release
from dmagate.errors import SetupError, UsageError

MAGIC, MAGIC_AT, FLAGS_AT = b"ARM\x64", 0x38, 0x18
BIG_ENDIAN = 1
PAGE_SIZES = {1: 4 << 10, 2: 16 << 10}  # by bits 1 and 2 of the flags
LONGEST_ARGUMENTS = 2047
PE_OFFSET_AT, PE_ARM64 = 0x3C, b"PE\0\0\x64\xaa"
BANNER = re.compile(rb"Linux version (\d\S*) \([^\n\0]*\) (#[^\n\0]*)\n")
BTF_HEADER = re.compile(rb"\x9f\xeb\x01\0\x18\0\0\0\0{4}(.{4})\1(.{4})", re.S)  # the strings follow the types


def _is_zboot(data: bytes) -> bool:
    header_at = int.from_bytes(data[PE_OFFSET_AT : PE_OFFSET_AT + 4], "little")
    return data.startswith(b"zimg", 4) and data.startswith(PE_ARM64, header_at)


def is_image(header: bytes) -> bool:
    with suppress(zlib.error):
        header = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress(header, 4096)
    return header.startswith(MAGIC, MAGIC_AT) or _is_zboot(header)


def _plain(path: Path) -> bytes:
    data = path.read_bytes()
    if packing.PACKERS.get(data[:2]) == "gzip":
        data = packing.expand(data, path)
    if _is_zboot(data):
        offset, size = struct.unpack_from("<2I", data, 8)
        data = packing.expand(data[offset : offset + size], path)
    if not data.startswith(MAGIC, MAGIC_AT):
        raise UsageError(f"{path} holds no arm64 Image")
    return data


def _is_truncated(data: bytes) -> bool:
    """Only an Image with an EFI stub tells its length."""
    if not data.startswith(b"MZ"):  # pefile collects all garbage when it refuses a file
        return False
    try:
        sections = pefile.PE(data=data, fast_load=True).sections
    except pefile.PEFormatError:
        return False
    return any(each.PointerToRawData + each.SizeOfRawData > len(data) for each in sections)


def read(path: Path) -> Image:
    data = _plain(path)
    if _is_truncated(data):
        raise UsageError(f"{path} is truncated")
    # A draft of the banner, with no build number, may be there too.
    if not (banners := sorted(BANNER.findall(data), key=lambda banner: banner[1].startswith(b"# "))):
        raise UsageError(f"{path} is an arm64 Image that is truncated or damaged: it names no version")
    release, build = (text.decode(errors="replace") for text in banners[0])
    if data[FLAGS_AT] & BIG_ENDIAN:
        raise UsageError(f"{path} is a big-endian arm64 kernel; dmagate boots little-endian ones")
    if not (page_size := PAGE_SIZES.get(data[FLAGS_AT] >> 1 & 3)):
        raise UsageError(f"{path} is an arm64 kernel whose pages are not of 4 or 16 KiB, which dmagate tests")
    return Image(Version(checked_release(release, path), build.strip()), page_size, LONGEST_ARGUMENTS, data)


def btf_in(path: Path) -> bytes:
    """An Image has no sections, so this goes by BTF's own header."""
    data = path.read_bytes()
    sizes = {found.start(): 24 + sum(struct.unpack("<2I", found[1] + found[2])) for found in BTF_HEADER.finditer(data)}
    if not sizes:
        raise SetupError(f"{path} has no BTF")
    start = max(sizes, key=sizes.__getitem__)  # a built-in BPF program has a little of its own
    return data[start : start + sizes[start]]
