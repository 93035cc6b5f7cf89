"""What a worker returns for a cell: the facts, the evidence, and the files that are kept."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dmagate.cell.facts import CellFacts
from dmagate.cell.guests import GuestCache
from dmagate.cell.plan import CellKey
from dmagate.devices.journal import Journal
from dmagate.guest.effect import Effect
from dmagate.host.files import write_atomically
from dmagate.traffic import frames

OUTPUT = "output.txt"
FILES = ("console.log", "packets.pcap", "ledger.json", "repeat.sh", "nic.log", OUTPUT)  # all that `save` may write


@dataclass
class Record:
    key: CellKey
    facts: CellFacts
    evidence: dict[str, Any] = field(default_factory=dict)  # for people; no verdict depends on it
    console: str = ""
    frames: list[bytes] = field(default_factory=list)  # of each variant's first trial and first hit
    ledgers: dict[str, Any] = field(default_factory=dict)  # by variant
    nic_log: str | None = None
    output: bytes | None = None  # of the command of a check
    samples: list[str] = field(default_factory=list)  # each a `Sample` in JSON

    def keep_logs(self, guests: GuestCache) -> None:
        self.console += guests.console
        if guests.nic_log is not None:
            self.nic_log = (self.nic_log or "") + guests.nic_log

    def keep_trial(self, variant: str, effect: Effect, journal: Journal, capture: Iterable[bytes]) -> None:
        self.ledgers[variant] = {"variant": variant, "detail": effect.detail} | journal.evidence(hit=effect.seen)
        self.frames += capture

    def whole_evidence(self) -> dict[str, Any]:
        """With the first trial that hit, or else that of the last variant whose trials all ran."""
        trials, variants = list(self.ledgers.values()), self.facts.variants
        whole = [trial for trial in trials if not variants[trial["variant"]].obstacle]
        shown: dict[str, Any] = [*(trial for trial in trials if trial["hit"]), *whole[-1:], *trials[-1:], {}][0]
        controls = {
            name: {"control": found}
            if isinstance(found, str)
            else {"no_target" if found.cannot_exist else "failed": found.reason}
            for name, variant in self.facts.variants.items()
            if (found := variant.control)
        }
        more = {"controls": controls, "read_back": self.facts.readback.found if self.facts.readback else {}}
        return shown | self.evidence | {name: value for name, value in more.items() if value}

    def to_wire(self) -> dict[str, Any]:
        return vars(self) | {"key": asdict(self.key), "facts": self.facts.model_dump(mode="json")}

    @staticmethod
    def from_wire(sent: dict[str, Any]) -> "Record":
        return replace(Record(**sent), key=CellKey(**sent["key"]), facts=CellFacts.model_validate(sent["facts"]))

    def save(self, out: Path, command: str) -> None:
        files = {
            "console.log": self.console.encode(),
            "packets.pcap": frames.pcap(self.frames),
            "ledger.json": json.dumps(self.ledgers, indent=1).encode(),
            "repeat.sh": f"{command}\n".encode(errors="surrogateescape"),
        }
        if self.nic_log is not None:
            files["nic.log"] = self.nic_log.encode()
        if self.output is not None:
            files[OUTPUT] = self.output
        for name, data in files.items():
            write_atomically(out / "cells" / self.key.id / name, data)
        (out / "cells" / self.key.id / "repeat.sh").chmod(0o755)
