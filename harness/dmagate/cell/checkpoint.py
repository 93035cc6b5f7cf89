"""Keeps results.json up to date while cells arrive, so that they outlive a run that is killed."""

import json
from pathlib import Path

from dmagate.host.files import write_atomically
from dmagate.results.model import Cell, Results
from dmagate.results.store import FILE


def _encoded(cell: Cell) -> str:
    return json.dumps(cell.model_dump(mode="json"))


class Checkpoint:
    """A cell is encoded once, since encoding them all after each would take as long as running them."""

    def __init__(self, found: Results, out: Path) -> None:
        self._file = out / FILE
        self._head = json.dumps(found.model_dump(mode="json", exclude={"cells"})).removesuffix("}")
        self._cells: dict[str, str] = {}

    def save(self, *cells: Cell) -> None:
        self._cells |= {cell.id: _encoded(cell) for cell in cells}
        write_atomically(self._file, f'{self._head},"cells":[{",".join(self._cells.values())}]}}\n'.encode())
