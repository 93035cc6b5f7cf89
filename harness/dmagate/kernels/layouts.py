"""Reads the offsets of struct members from a kernel's BTF or DWARF, with pahole."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.errors import SetupError, UsageError
from dmagate.host import cache, commands

STRUCTS = ("sk_buff", "skb_shared_info")
STRUCT = re.compile(r"^struct (\w+) \{$(.*?)^\}", re.M | re.S)
# A bit field has a colon in its offset, and is left out.
MEMBER = re.compile(r"\b(\w+)(?:\[\d*\])*(?: __attribute__\(\(.*\)\))?; +/\* +(\d+) +\d+ \*/$", re.M)

Layouts = Mapping[str, Mapping[str, int]]


def parse(text: str) -> Layouts:
    return {name: {member: int(at) for member, at in MEMBER.findall(body)} for name, body in STRUCT.findall(text)}


def _read(kernel: Path, vmlinux: Path | None, architecture: Architecture, folder: Path) -> None:
    found: Layouts = {}
    with suppress(SetupError, UsageError):  # pahole fails on a kernel that has neither
        if not vmlinux:
            (folder / "vmlinux").write_bytes(architecture.type_information(kernel))
        ask = ["pahole", "--format_path=btf,dwarf", f"--class_name={','.join(STRUCTS)}"]
        found = parse(commands.output([*ask, vmlinux or folder / "vmlinux"]))
    (folder / "vmlinux").unlink(missing_ok=True)
    (folder / "layouts.json").write_text(json.dumps(found))


def of(
    kernel: Path, sha256: str, options: Mapping[str, str] | None, vmlinux: Path | None, architecture: Architecture
) -> Layouts:
    """A boot image keeps its BTF. DWARF is only in a build folder's vmlinux."""
    source = "DEBUG_INFO" if vmlinux else "DEBUG_INFO_BTF"
    if (options is not None and source not in options) or not commands.find("pahole"):
        return {}
    name = cache.key(sha256, source, *STRUCTS)
    folder = cache.entry("layouts", name, lambda to: _read(kernel, vmlinux, architecture, to))
    found: Layouts = json.loads((folder / "layouts.json").read_text())
    return found
