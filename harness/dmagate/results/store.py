"""Reads, writes and merges result files."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from dmagate.errors import UsageError
from dmagate.host.files import first_problem, read_text, write_atomically
from dmagate.results.causes import joined
from dmagate.results.coverage import joined_changes, joined_coverage
from dmagate.results.migration import M, opened
from dmagate.results.model import Cell, Model, Results

FORMAT = 1
FILE = "results.json"
MAX_SIZE = 256 << 20
# The fields in which the shards of a run agree
SHARED = {
    "kernel": "kernels",
    "plan": "plans",
    "seed": "seeds",
    "qemu": "versions of QEMU",
    "accel": "accelerators",
    "claims": "claims",
}
KINDS = {FILE: "a results", "audit.json": "an audit", "bench.json": "a bench"}


def load_as(model: type[M], path: Path, name: str) -> M:
    """Read a result file, or the one called `name` in a folder."""
    path = path / name if path.is_dir() else path
    try:
        data = json.loads(read_text(path, MAX_SIZE))
        if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
            raise UsageError(f"{path} has format {data['format']}, and this dmagate reads up to {FORMAT}. Upgrade it.")
        return opened(model, data)
    except ValidationError as error:
        raise UsageError(f"{path} is not {KINDS[name]} file: {first_problem(error)}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def load(path: Path) -> Results:
    return load_as(Results, path, FILE)


def save_as(content: Model, path: Path) -> None:
    write_atomically(path, json.dumps(content.model_dump(mode="json"), indent=1).encode() + b"\n")


def save(results: Results, folder: Path) -> None:
    save_as(results, folder / FILE)


def _contrast(one: object, other: object) -> str:
    if isinstance(one, Model) and isinstance(other, Model):
        return f", which differ in {', '.join(name for name, value in one if value != getattr(other, name, None))}"
    return f": {one} and {other}" if isinstance(one, str | int) else ""


def merge(parts: Sequence[tuple[Path, Results]]) -> Results:
    (first_path, first), cells = parts[0], dict[str, Cell]()
    for path, part in parts:
        for name, what in SHARED.items():
            if (theirs := getattr(part, name)) != (ours := getattr(first, name)):
                raise UsageError(f"{path} and {first_path} are results of different {what}{_contrast(theirs, ours)}")
        for cell in part.cells:
            if cells.setdefault(cell.id, cell) is not cell:
                raise UsageError(f"{path} repeats the cell {cell.id}; give each shard once")
    order = first.plan.cells if first.plan else []
    whole = cells.keys() >= set(order) and all(part.complete for _, part in parts)
    if first.plan and all(part.shard for _, part in parts):
        whole &= len({part.shard for _, part in parts}) == first.plan.shards
    ordered = [cells.pop(name) for name in order if name in cells] + list(cells.values())
    causes = joined(cause for _, part in parts for cause in part.causes)
    found = {"cells": ordered, "causes": causes, "grouped": all(part.grouped for _, part in parts)}
    changes = None if first.diff is None else joined_changes(each for _, part in parts for each in part.diff or ())
    found |= {"coverage": joined_coverage(part.coverage for _, part in parts), "diff": changes}
    return first.model_copy(update={**found, "complete": whole, "shard": None})
