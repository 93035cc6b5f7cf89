"""The one gate. A run, an audit and a bench each yield cases, and `exit_code` decides."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Generic, TypeVar

from dmagate.audit.model import Audit, Cause
from dmagate.bench.rows import Bench
from dmagate.results.model import Breach, Cell, Results

Subject = TypeVar("Subject", Results, Audit, Bench)


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    CANNOT_JUDGE = 3
    NOTHING_APPLIES = 4


class Status(StrEnum):
    FAILS = "fails"
    UNJUDGED = "cannot be judged"
    WAIVED = "is waived"
    IMPROVED = "has improved"
    KNOWN = "is exposed in the baseline too"
    UNCLAIMED = "is exposed, and nothing claims it"
    ADVISORY = "is advisory"
    HOLDS = "holds"
    SKIPPED = "does not apply"


BAD = (Status.FAILS, Status.UNJUDGED)


@dataclass(frozen=True)
class Case:
    """A cell or a cause of a run; a guest or a cause of an audit; or a figure of a bench."""

    id: str
    status: Status
    why: str
    cell: Cell | None = None
    cause: Cause | None = None
    breach: Breach | None = None
    only_lacks: bool = False  # nothing is amiss but that variants lack a piece of the set-up
    accepted: Mapping[str, str] = field(default_factory=dict)  # the missing pieces that are waived, with the reasons
    excuse: str = ""  # the reason of the waiver that covers it

    @property
    def name(self) -> str:
        """Without its protection, device and IOMMU."""
        return self.breach.id if self.breach else self.cell.scenario if self.cell else self.id

    @property
    def is_known(self) -> bool:
        """It is a finding that a waiver or the baseline has accepted."""
        return self.status in (Status.WAIVED, Status.KNOWN) and not self.only_lacks


@dataclass(frozen=True)
class Remark:
    text: str
    is_problem: bool = False  # the gate cannot pass


@dataclass(frozen=True)
class Judgement(Generic[Subject]):
    results: Subject
    cases: tuple[Case, ...]
    remarks: tuple[Remark, ...]
    applies: bool  # something of what was asked for exists, here or in another shard
    has_baseline: bool

    @property
    def notes(self) -> list[str]:
        return [each.text for each in self.remarks if not each.is_problem]

    @property
    def problems(self) -> list[str]:
        """Why the whole cannot be judged."""
        found: list[str] = [each.text for each in self.remarks if each.is_problem]
        return found if self.results.complete else [*found, "the results are incomplete"]

    @property
    def exit(self) -> Exit:
        return exit_code(self.cases, doubted=bool(self.problems), applies=self.applies)

    def having(self, *statuses: Status) -> list[Case]:
        return [case for status in statuses for case in self.cases if case.status is status]


def exit_code(cases: Iterable[Case], *, doubted: bool, applies: bool) -> Exit:
    """It is CANNOT_JUDGE unless something else is shown."""
    statuses = {case.status for case in cases}
    if Status.FAILS in statuses:
        return Exit.FAILED
    if not doubted and statuses.isdisjoint(BAD):
        return Exit.PASSED if applies else Exit.NOTHING_APPLIES
    return Exit.CANNOT_JUDGE
