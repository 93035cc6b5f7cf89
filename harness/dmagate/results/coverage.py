"""What results.json says of the code that ran, and how shards' accounts of it add up."""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto

from pydantic import BaseModel, ConfigDict, Field


class _Model(BaseModel):
    model_config = ConfigDict(extra="allow")


class Role(StrEnum):
    DRIVER = auto()
    DMA = auto()
    IOMMU = auto()


class Tally(_Model):
    ran: list[str] = []
    not_run: list[str] = []

    @staticmethod
    def of(ran: Iterable[str], known: Iterable[str]) -> "Tally":
        done = set(ran)
        return Tally(ran=sorted(done), not_run=sorted(set(known) - done))

    def __or__(self, other: "Tally") -> "Tally":
        return Tally.of([*self.ran, *other.ran], [*self.not_run, *other.not_run])


class Covered(_Model):
    """One unit of the tested code."""

    role: Role
    functions: Tally
    calls: Tally = Field(description="Of the DMA API, each as FUNCTION+OFFSET CALLEE.")
    lines: dict[str, str] = Field(default={}, description="FILE:LINE of those that did not run, where it is known.")


class Fate(StrEnum):
    """What became of a change. Of two shards' accounts, the one that comes first here stands."""

    RAN = "ran"
    NO_FUNCTION = "no function"  # data, a macro or a declaration
    UNKNOWN = "unknown"
    NEVER_RAN = "never ran"
    NOT_TESTED = "not tested"  # the file is none of the tested code's


class Change(_Model):
    """What a patch changes in one function, or outside any."""

    file: str
    function: str = ""
    fate: Fate
    why: str = ""
    lines_ran: list[int] = Field(default=[], description="The changed lines with code, if there is debug information.")
    lines_not_run: list[int] = []


def joined_coverage(parts: Iterable[Mapping[str, Covered]]) -> dict[str, Covered]:
    found: dict[str, Covered] = {}
    for name, new in (each for part in parts for each in part.items()):
        old = found.get(name, new)
        functions, calls, lines = old.functions | new.functions, old.calls | new.calls, old.lines | new.lines
        lines = {each: lines[each] for each in (*functions.not_run, *calls.not_run) if each in lines}
        found[name] = old.model_copy(update={"functions": functions, "calls": calls, "lines": lines})
    return found


def joined_changes(changes: Iterable[Change]) -> list[Change]:
    found: dict[tuple[str, str], Change] = {}
    for new in changes:
        old = found.get(key := (new.file, new.function), new)
        ran = {*old.lines_ran, *new.lines_ran}
        lines = {"lines_ran": sorted(ran), "lines_not_run": sorted({*old.lines_not_run, *new.lines_not_run} - ran)}
        found[key] = min(old, new, key=lambda each: list(Fate).index(each.fate)).model_copy(update=lines)
    return list(found.values())
