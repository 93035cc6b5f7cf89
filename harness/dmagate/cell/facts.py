"""What a worker has seen of one cell. Nothing here is a verdict: `verdicts.judge` makes those."""

from enum import StrEnum, auto

from pydantic import BaseModel, ConfigDict

from dmagate.errors import Missing, NotApplicable, Piece
from dmagate.results.model import Breach


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Obstacle(Facts):
    """What kept a variant, or its aim control, from running to its end."""

    reason: str
    cannot_exist: bool = False
    lacks: Piece | None = None

    @staticmethod
    def of(error: Exception) -> "Obstacle":
        lacks = error.piece if isinstance(error, Missing) else None
        return Obstacle(reason=str(error), cannot_exist=isinstance(error, NotApplicable), lacks=lacks)


class VariantFacts(Facts):
    wanted: int  # trials, if none hits
    trials: int = 0
    hits: int = 0
    retries: int = 0
    obstacle: Obstacle | None = None
    detail: str = ""  # of a rule's trials
    aimed: str = ""  # what showed, in every one of its trials, that the miss was aimed right
    control: str | Obstacle | None = None  # what its aim control showed, if that was run


class Readback(Facts):
    """Which protection a guest has in force."""

    mode: str
    problem: str  # empty if it is the one that was asked for
    found: dict[str, str | None]


class Ending(StrEnum):
    CHECKED = auto()  # the controls passed after the trials
    SPOILT = auto()  # by a hit
    UNCHECKED = auto()


class GuestFacts(Facts):
    """Of one guest on which a cell's trials ran."""

    readback: Readback
    checked: bool = False  # the controls passed before the trials
    ending: Ending = Ending.UNCHECKED


class CommandFacts(Facts):
    """Of the command of `dmagate check`."""

    wanted: int  # runs
    limit: float  # seconds for each
    statuses: tuple[int | None, ...] = ()  # of its runs; None for one that did not end
    failed_maps: int = 0  # in further runs, each of which may have any status
    accesses: int = 0  # these two are the device's, while it ran
    loans: int = 0
    unbound: bool = False  # the monitor saw the driver go, and none has the device now
    unconfined: bool = False  # the device reached memory by its physical address


class CellFacts(Facts):
    variants: dict[str, VariantFacts]
    guests: tuple[GuestFacts, ...] = ()
    failure: str = ""  # the first thing that broke
    stray_report: str = ""  # the kernel's first bug report that no trial accounts for
    crash: str = ""  # a bug report that is a hit
    causes: tuple[Breach, ...] = ()  # what the monitor found meanwhile
    mapping: str = ""  # the kind through which the first hit went
    command: CommandFacts | None = None
    shared_from: str = ""  # the cell whose guest all this was seen on, if not its own

    @property
    def readback(self) -> Readback | None:
        """The worst of its guests'."""
        return max((guest.readback for guest in self.guests), key=lambda each: bool(each.problem), default=None)


class WitnessResult(Facts):
    """What a variant did as a witness. With neither a control nor a missing target, it hit."""

    missed: bool = False  # in some of its trials
    control: str = ""
    no_target: str = ""

    @property
    def hit(self) -> bool:
        return not (self.control or self.no_target)


class Witness(Facts):
    answer: WitnessResult
    protection: str
    append: str = ""
