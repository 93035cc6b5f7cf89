"""A cell's result together with the files that are kept for it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dmagate.cell.guests import GuestCache
from dmagate.host.files import write_atomically
from dmagate.results.model import Cell
from dmagate.traffic import frames

FILES = ("console.log", "packets.pcap", "ledger.json", "repeat.sh", "nic.log")  # all that `save` may write


@dataclass
class Record:
    cell: Cell
    console: str = ""
    frames: list[bytes] = field(default_factory=list)  # of each variant's first trial and first hit
    ledgers: dict[str, Any] = field(default_factory=dict)  # by variant
    nic_log: str | None = None

    def keep_logs(self, guests: GuestCache) -> None:
        self.console += guests.console
        if guests.nic_log is not None:
            self.nic_log = (self.nic_log or "") + guests.nic_log

    def to_wire(self) -> dict[str, Any]:
        return vars(self) | {"cell": self.cell.model_dump(mode="json")}

    @staticmethod
    def from_wire(sent: dict[str, Any]) -> "Record":
        return replace(Record(**sent), cell=Cell.model_validate(sent["cell"]))

    def save(self, out: Path) -> None:
        files = {
            "console.log": self.console.encode(),
            "packets.pcap": frames.pcap(self.frames),
            "ledger.json": json.dumps(self.ledgers, indent=1).encode(),
            "repeat.sh": f"{self.cell.evidence['command']}\n".encode(errors="surrogateescape"),
        }
        if self.nic_log is not None:
            files["nic.log"] = self.nic_log.encode()
        for name, data in files.items():
            write_atomically(out / "cells" / self.cell.id / name, data)
