"""Reads a kernel's config."""

import gzip
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from dmagate.builds.linux import options_in
from dmagate.errors import UsageError

MAX_SIZE = 4 << 20
# An option that newer kernels have folded into another
SUCCESSORS = {"PROC_SYSCTL": "SYSCTL"}


def _text(path: Path) -> str:
    """/proc/config.gz is compressed."""
    with path.open("rb") as file:
        data = file.read(MAX_SIZE)
    if data.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(path) as packed:
                data = packed.read(MAX_SIZE)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return ""
    return "" if b"\0" in data[:4096] else data.decode(errors="replace")


def is_config(path: Path) -> bool:
    return bool(re.search(r"^CONFIG_\w+=", _text(path)[:4096], re.M))


def read(path: Path, release: str) -> dict[str, str]:
    text = _text(path)
    written_for = re.search(r"^# Linux/\S+ ((\d+\.\d+)\S*) Kernel Configuration", text[:4096], re.M)
    if written_for and re.findall(r"^\d+\.\d+", release) != [written_for[2]]:
        raise UsageError(f"the config is of another build: {path} is for {written_for[1]}, not {release}")
    return options_in(text)


def has(options: Mapping[str, str], name: str) -> bool:
    return name in options or SUCCESSORS.get(name, name) in options
