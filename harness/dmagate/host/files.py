"""Reads the files that users give, and writes files whole or not at all."""

import threading
from pathlib import Path

from pydantic import ValidationError

from dmagate.errors import SetupError, UsageError


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text") from error
    if len(text) > limit:
        raise UsageError(f"{path} is larger than {limit >> 20} MiB")
    return text


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
    return f"{place}: {problem['msg']}" if place else problem["msg"]


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
