"""Expands a kernel that Kbuild has compressed."""

import subprocess
import tempfile
from pathlib import Path

from dmagate.errors import UsageError
from dmagate.host import commands

PACKERS = {b"\x1f\x8b": "gzip", b"\xfd7": "xz", b"\x5d\0": "lzma", b"\x02\x21": "lz4", b"\x28\xb5": "zstd"}
MAX_SIZE = 512 << 20  # all of a guest's memory
GZIP_WARNING = 2  # its exit status if something follows the stream, such as a signature


def expand(packed: bytes, path: Path) -> bytes:
    """`path` is the file that it came from."""
    if not (packer := PACKERS.get(packed[:2])):
        raise UsageError(f"{path} is compressed in an unknown way")
    with tempfile.TemporaryFile() as file:
        file.write(packed)
        file.seek(0)
        command = [commands.tool(packer), "-dq"]
        with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            plain = process.stdout.read(MAX_SIZE + 1)
    if len(plain) > MAX_SIZE:
        raise UsageError(f"{path} expands to more than {MAX_SIZE >> 20} MiB")
    if process.returncode not in (0, GZIP_WARNING * (packer == "gzip")):
        raise UsageError(f"cannot decompress {path}: it is truncated or damaged")
    return plain
