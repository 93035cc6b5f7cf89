"""A cell's evidence, typed. Any release may have written it, so a part that does not fit is left out."""

from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ValidationError

from dmagate.results.model import Cell

CRASH = "the kernel reported"
ELSEWHERE = "other memory"
FORGING = ("pool", "driver", "stale")  # the weaknesses whose writes are addresses, lengths and ids


def _bytes(text: object) -> bytes:
    with suppress(ValueError):
        return bytes.fromhex(str(text))
    return b""


Hex = Annotated[bytes, BeforeValidator(_bytes)]


class LedgerEntry(BaseModel):
    address: str = ""
    length: int = 0
    write: bool = False


class Action(BaseModel):
    action: str = ""
    address: str = ""
    length: int = 0
    mapping: str = ""
    accepted: bool = False
    data: Hex = b""

    @property
    def kind(self) -> str:
        return "write" if self.action.startswith("race") else self.action

    @property
    def landed(self) -> bool:
        """In the memory that it was aimed at."""
        return self.accepted and self.mapping != ELSEWHERE

    def content(self, weakness: str) -> str:
        """All the data that was kept, and how it reads."""
        data = self.data
        if not data or (self.kind == "read" and not self.accepted):
            return ""
        text = data.hex(" ", -4) if any(data) else f"{len(data)} zero bytes"
        if len(data) >= 4 and data.isascii() and data.decode().isprintable():
            text += f' = "{data.decode()}"'
        elif weakness in FORGING and self.kind == "write" and any(data):
            size = 8 if len(data) == 8 and weakness == "pool" else 4
            words = (int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size))
            text += f" = {' '.join(map(hex, words))} in little-endian"
        return text + (f" (the first {len(data)} of {self.length} bytes)" if len(data) < self.length else "")


class PacketEvidence(BaseModel):
    before: Hex = b""
    after: Hex = b""


class Evidence(BaseModel):
    variant: str = ""
    detail: str = ""
    command: str = ""
    target: str = ""
    loan: str = ""
    told: list[str] = []
    console: list[str] = []
    console_of_boot: bool = False  # so its lines may be of other cells
    report: list[str] = []
    output: list[str] = []  # of the command of a check
    traces: dict[str, list[str]] = {}
    controls: dict[str, dict[str, str]] = {}
    actions: list[Action] = []
    ledger: list[LedgerEntry] = []
    packet: PacketEvidence = PacketEvidence()

    @classmethod
    def of(cls, cell: Cell, *only: str) -> Self:
        given: dict[str, Any] = {name: value for name, value in cell.evidence.items() if not only or name in only}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            unfit = {problem["loc"][0] for problem in error.errors()}
            return cls.model_validate({name: value for name, value in given.items() if name not in unfit})

    @property
    def mappings(self) -> list[str]:
        return sorted({action.mapping for action in self.actions if action.landed})

    @property
    def blocks(self) -> dict[str, list[str]]:
        """What the kernel and the user's command have to say, line by line."""
        blocks = self.traces | {"the command's output": self.output, "the kernel's report": self.report}
        return {title: lines for title, lines in blocks.items() if lines}
