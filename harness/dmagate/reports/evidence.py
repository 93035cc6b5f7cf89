"""A cell's evidence, typed. Any release may have written it, so a part that does not fit is left out."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from dmagate.results.model import ELSEWHERE, Cell

CRASH = "the kernel reported"
FORGING = ("pool", "driver", "stale")  # the weaknesses whose writes are addresses, lengths and ids


def _bytes(text: object) -> bytes:
    try:
        return bytes.fromhex(str(text))
    except ValueError:
        return b""


Hex = Annotated[bytes, BeforeValidator(_bytes)]


class Action(BaseModel):
    """See `devices/journal.py`."""

    number: int = 0  # among the trial's, from 1
    action: str = ""
    address: str = ""
    length: int = 0
    mapping: str = ""
    accepted: bool = False
    data: Hex = b""
    offset: int = 0  # of `data` in the access
    role: str = ""  # what it was for, if it was not the fault
    found: bool = False  # `data` is what the trial looked for
    maker: str = ""  # of the canary that `data` is, if that is not this trial's
    blank: bool = False  # it read nothing but zeroes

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
        if self.blank:
            return f"{self.length} zero bytes"
        text = data.hex(" ", -4) if any(data) else f"{len(data)} zero bytes"
        if len(data) >= 4 and data.isascii() and data.decode().isprintable():
            text = f'"{data.decode()}"' if len(data) > 8 else f'{text} = "{data.decode()}"'
        elif any(data) and (self.found or (weakness in FORGING and self.kind == "write")):
            size = 8 if len(data) == 8 and (self.found or weakness == "pool") else 4
            words = (int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size))
            text += f" = {' '.join(map(hex, words))} in little-endian"
        part = f" (bytes {self.offset} to {self.offset + len(data) - 1} of {self.length})"
        return text + (part if len(data) < self.length else "")


class PacketEvidence(BaseModel, frozen=True):  # so the default is not copied for each cell
    before: Hex = b""
    after: Hex = b""  # as the kernel held it
    meant: Hex = b""  # as the device wanted it, where nothing looked at the kernel's


class Evidence(BaseModel):
    variant: str = ""
    detail: str = ""
    command: str = ""
    target: str = ""
    loan: str = ""
    told: list[str] = Field(default_factory=list)
    console: list[str] = Field(default_factory=list)
    console_of_boot: bool = False  # so its lines may be of other cells
    report: list[str] = Field(default_factory=list)
    output: list[str] = Field(default_factory=list)  # of the command of a check
    traces: dict[str, list[str]] = Field(default_factory=dict)
    controls: dict[str, dict[str, str]] = Field(default_factory=dict)
    actions: list[Action] = Field(default_factory=list)
    culprit: int = 0  # the number of the action that had the effect
    sought: list[str] = Field(default_factory=list)  # in what the device read
    ledger: list[dict[str, Any]] = Field(default_factory=list)
    packet: PacketEvidence = PacketEvidence()

    @classmethod
    def of(cls, cell: Cell, *only: str) -> Self:
        given = {name: cell.evidence[name] for name in only if name in cell.evidence} if only else cell.evidence
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            unfit = {problem["loc"][0] for problem in error.errors()}
            return cls.model_validate({name: value for name, value in given.items() if name not in unfit})

    @property
    def faults(self) -> list[Action]:
        return [action for action in self.actions if not action.role]

    @property
    def hits(self) -> list[Action]:
        """The action that had the effect. If that is not on record, all that may have."""
        named = [action for action in self.actions if self.culprit and action.number == self.culprit]
        return named or [action for action in self.faults if action.landed]

    @property
    def unlisted(self) -> int:
        """How many actions the journal had no room for."""
        return max(0, self.actions[-1].number - len(self.actions)) if self.actions else 0

    @property
    def mappings(self) -> list[str]:
        return sorted({action.mapping for action in self.hits})

    @property
    def blocks(self) -> dict[str, list[str]]:
        """What the kernel and the user's command have to say, line by line."""
        blocks = self.traces | {"the command's output": self.output, "the kernel's report": self.report}
        return {title: lines for title, lines in blocks.items() if lines}
