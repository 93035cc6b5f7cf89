"""Reads the files that users give, and writes files whole or not at all."""

import re
import threading
import tomllib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dmagate.errors import SetupError, UsageError


def read_text(path: Path, limit: int = 1 << 20, errors: str = "strict") -> str:
    """Line ends stay as they are. UTF-16 is what PowerShell's `>` writes."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= limit and (block := file.read(1 << 20)):  # one read would reserve all of the limit
                data += block
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise UsageError(f"{path} is larger than {limit >> 20} MiB")
    try:
        return data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", read_text(path)))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
    return f"{place}: {problem['msg']}" if place else problem["msg"]


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if isinstance(data, bytes):
                partial.write_bytes(data)
            else:
                with partial.open("wb") as file:
                    file.writelines(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
