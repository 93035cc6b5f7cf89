"""audit.json: its model."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from dmagate.results.model import KernelId, Model
from dmagate.results.store import load_as, save_as

FILE = "audit.json"

Kind = Literal["double-read", "pointer-exposed", "pointer-trusted"]
Memory = Literal["coherent", "streaming"]
Standing = Literal["new", "advisory", "known"]
Places = dict[str, int]


class OfAudit(Model):
    protection: str
    device: str

    @property
    def where(self) -> tuple[str, str]:
        return self.protection, self.device

    @property
    def name(self) -> str:
        return ", ".join(self.where)


class Finding(OfAudit):
    kind: Kind
    memory: Memory
    functions: list[str] = Field(min_length=1, description="Where it happened, then those that had the bytes before.")
    count: int
    lines: dict[str, list[str]] = Field(default={}, description="By function, where there is debug information.")
    causes: list[str] = Field(default=[], description="The ids of its causes.")
    polled: bool = Field(default=False, description="It only reads a polled word again. Files without causes omit it.")

    @property
    def key(self) -> tuple[str, ...]:
        return self.protection, self.device, self.kind, self.memory, self.functions[0]


class Cause(OfAudit):
    """What one fix would remove."""

    id: str = Field(description="The same in every run, for one protection and device.")
    title: str
    fix: str
    kinds: list[Kind] = Field(min_length=1, description="Of its findings, the worst first.")
    memory: Memory
    functions: list[str] = Field(min_length=1, description="Where it showed, the most frequent first.")
    findings: int = Field(description="How many findings name it.")
    count: int
    lines: dict[str, list[str]] = Field(default={}, description="By function, where there is debug information.")
    broad: bool = Field(default=False, description="It lies in how memory is mapped, and not in its functions.")
    places: Places = Field(
        default={}, description="What a baseline holds it to: if broad, its mappings; else instructions by function."
    )
    standing: Standing | None = Field(default=None, description="Against the baseline, if there was one.")
    why: str = Field(default="", description="It has that standing.")
    added: list[str] = Field(default=[], description="If the baseline has the cause: the functions that make it new.")


class PagesInReach(Model):
    """Pages, at one stop point in the workload."""

    readable: int
    writable: int
    aliased: int = Field(description="Have several I/O addresses.")
    stale: int = Field(description="Have one that only the IOTLB still knows.")


class Audited(OfAudit):
    outcome: Literal["done", "n/a", "inconclusive"]
    reason: str = ""
    device_accesses: int = 0
    cpu_accesses: int = Field(default=0, description="To memory in the device's reach.")
    reach: PagesInReach | None = None
    possible: dict[str, Places] = Field(
        default={}, description="By id: causes, and places of them, that another run of this kernel may show by chance."
    )


class Audit(Model):
    format: Literal[1]
    complete: bool = True
    kernel: KernelId | None = None
    audited: list[Audited] = Field(default=[])
    causes: list[Cause] = Field(default=[], description="Ranked within each audit.")
    grouped: bool = Field(default=True, description="False if it has only findings, as in the first release.")
    findings: list[Finding]

    def causes_of(self, where: tuple[str, str]) -> list[Cause]:
        return [cause for cause in self.causes if cause.where == where]

    def findings_of(self, cause: Cause) -> list[Finding]:
        return [each for each in self.findings if each.where == cause.where and cause.id in each.causes]

    def having(self, standing: Standing) -> list[Cause]:
        return [cause for cause in self.causes if cause.standing == standing]

    @property
    def done(self) -> set[tuple[str, str]]:
        return {each.where for each in self.audited if each.outcome == "done"}

    @property
    def failed(self) -> set[tuple[str, str]]:
        return {each.where for each in self.audited} - self.done

    def state(self, each: Audited) -> str:
        if each.outcome != "done":
            return f"{each.outcome}: {each.reason}"
        number = len(self.causes_of(each.where))
        reach = f"; {each.reach.readable} pages readable, {each.reach.writable} writable" if each.reach else ""
        return f"{number} {'cause' if number == 1 else 'causes'}{reach}"


def load(path: Path) -> Audit:
    return load_as(Audit, path, FILE)


def save(audit: Audit, folder: Path) -> None:
    save_as(audit, folder / FILE)
