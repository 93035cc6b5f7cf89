"""results.json: its model."""

import re
from collections.abc import Sequence
from datetime import date
from enum import StrEnum
from fnmatch import fnmatchcase, translate
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dmagate.results.coverage import Change, Covered

RULE_CHECKS = ("sweep.", "reach.")  # the scenarios that search the device's reach, and do not aim at one place
CHECK = "check"  # the scenario of `dmagate check`, whose cells only their causes can expose
FALSE_VALUES = "driver.values"  # the scenario that generates them
GENERATED = (*RULE_CHECKS, FALSE_VALUES)  # the scenarios whose exposures have causes
ELSEWHERE = "other memory"  # the mapping of an access that did not lead to its target
CHANGING = "changing"  # that of a race, if it is not known
WHOLE = "(all)"  # the variant that stands for every other, in a cell that has only a verdict of its own


class Verdict(StrEnum):
    EXPOSED = "exposed"
    BLOCKED = "blocked"
    NOT_APPLICABLE = "n/a"
    INCONCLUSIVE = "inconclusive"


JUDGED = (Verdict.EXPOSED, Verdict.BLOCKED)


class Model(BaseModel):
    model_config = ConfigDict(extra="allow")  # a later version may add fields, and they are kept


class Outcome(Model):
    verdict: Verdict
    trials: int = Field(default=0, ge=0)
    hits: int = Field(default=0, ge=0)
    retries: int = Field(default=0, ge=0, description="Tries that missed their moment, and are not among the trials.")
    reason: str = ""


class VariantOutcome(Outcome):
    witnessed: bool | None = Field(default=None, description="If blocked: whether its aim was shown to be right.")
    witness: str = Field(default="", description="What showed it: a hit under a weaker protection, or an aim control.")
    unchecked: bool = Field(default=False, description="If blocked: nothing checked that the kernel has its target.")
    no_target: bool = Field(default=False, description="If n/a: the kernel keeps nothing where the fault aims.")
    lacks: str = Field(default="", description="If inconclusive only for want of a piece of the set-up: that piece.")


class Cell(Outcome):
    id: str = Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")
    scenario: str
    weakness: str
    protection: str
    device: str
    iommu: str
    mode: str | None = Field(default=None, description="The protection that was found to be in force.")
    in_force: bool | None = Field(default=None, description="Whether that is the one that was asked for.")
    stray_report: str = Field(default="", description="The kernel's first bug report that no trial accounts for.")
    guards: list[str] = Field(default=[], description="The kernel files to look at if the cell regresses.")
    causes: list[str] = Field(default=[], description="The ids of those that the monitor found while it ran.")
    shared_from: str = Field(default="", description="If it ran no trials of its own: the cell whose trials judged it.")
    variants: dict[str, VariantOutcome] = {}
    evidence: dict[str, Any] = {}


class Breach(Model):
    """A cause: the breaches of one rule that one fix would remove, for one protection, device and IOMMU."""

    id: str = Field(description="The rule, and the function to blame. It has no address, so it outlives a build.")
    protection: str = ""
    device: str = ""
    iommu: str = ""
    title: str
    rule: str
    weakness: str | None = Field(description="None for a misuse of the DMA API, which fails under any protection.")
    call: str = Field(description="The kernel's function at which the rule was broken.")
    function: str = Field(description="The driver's function that made the loan, or else the wrong unmap.")
    count: int = Field(ge=0)
    detail: str = ""
    proof: str = Field(default="", description="What the adversary did there at that moment.")
    traces: dict[str, list[str]] = {}
    check: list[str] = Field(default=[], description="The options with which `dmagate check` takes the steps to it.")
    cells: list[str] = Field(default=[], description="Those in which it was seen.")

    @property
    def key(self) -> str:
        return f"{self.protection}.{self.device}.{self.iommu}.{self.id}"


class KernelId(Model):
    release: str
    sha256: str = Field(description="Of the boot image.")
    architecture: str = Field(default="x86-64", description="x86-64 or arm64. A file that names none is of x86-64.")

    @property
    def title(self) -> str:
        return self.release if self.architecture == "x86-64" else f"{self.release} on {self.architecture}"


class Plan(Model):
    """What was asked for. The shards of one run share it."""

    cells: list[str] = Field(description="The ids of all shards.")
    applicable: int = Field(description="How many of them no static fact rules out.")
    shards: int = Field(default=1, ge=1)
    repeat: int | None = None
    append: str = ""
    named: dict[str, list[str]] = Field(default={}, description="The protections, devices and IOMMUs given by name.")
    ruled_out: dict[str, str] = Field(default={}, description="The cells that a static fact rules out, with the fact.")
    scenarios: str = Field(default="", description="A digest of the scenarios' files.")
    modules: str = Field(default="", description="A digest of the kernel's modules.")
    diff: str = Field(default="", description="A digest of what --diff changes.")


class Claims(Model):
    weaknesses: list[str] = Field(description="Those that the protection claims to stop.")
    as_found: bool = Field(default=False, description="It also has the claims of the mode that a cell found.")
    extends: str | None = Field(default=None, description="The protection that it builds on.")
    summary: str = ""
    append: str | None = Field(default=None, description="The kernel arguments that select it.")
    options: list[str] = Field(default=[], description="The options that the kernel's config needs, less CONFIG_.")
    changes_machine: bool = Field(default=False, description="Its arguments alone do not select it.")


class Description(Model):
    summary: str = Field(default="", description="What the device does.")
    effect: str = Field(default="", description="What a hit is.")


class EarlierVariant(Model):
    verdict: Verdict
    witnessed: bool | None = None
    unchecked: bool = False


class EarlierCell(Model):
    """What the gate needs of a baseline's cell."""

    verdict: Verdict
    mode: str | None = None
    in_force: bool | None = None
    variants: dict[str, EarlierVariant] = {}


class Baseline(Model):
    complete: bool
    cells: dict[str, EarlierCell] = Field(description="Those that the plan has too, by id.")
    left_out: int = Field(description="How many others it has.")
    left_out_judged: int = Field(description="How many of those are exposed or blocked.")
    left_out_ids: list[str] = []
    causes: list[str] | None = Field(default=None, description="As PROTECTION.DEVICE.IOMMU.ID, if it has a list.")
    kernel: KernelId | None = None
    settings: dict[str, str] = Field(default={}, description="How it was run: its seed, its --append and the like.")


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(pattern.lower()))


class RecordedWaiver(Model):
    cell: str
    reason: str
    until: date | None = None
    lacks: list[str] = Field(default=[], description="If any: it excuses only the variants that lack these pieces.")
    cause: str = Field(default="", description="If set: it excuses only the causes whose ids match.")
    shipped: bool = Field(default=False, description="It came with dmagate, and not from the user.")
    by_chance: bool = Field(default=False, description="Its cause shows in some runs only, so a baseline may lack it.")
    exposes: list[str] = Field(default=[], description="If shipped: the scenarios whose cells its cause may expose.")
    variants: list[str] = Field(default=[], description="If any: it excuses no cell in which another is exposed.")
    stray: bool = Field(default=False, description="It matches no cell of the catalogue.")

    @property
    def title(self) -> str:
        if self.cause:
            return f"the waiver for {self.cause}" + (f" in {self.cell}" if self.cell != "*" else "")
        return f"the waiver for {self.cell}" + (f" that lacks {', '.join(self.lacks)}" if self.lacks else "")

    @property
    def excuses_new(self) -> bool:
        """The user did not ask for a shipped waiver, so it excuses no regression."""
        return self.by_chance or not self.shipped

    def covers(self, breach: Breach) -> bool:
        return fnmatchcase(breach.id, self.cause.lower()) and any(map(self.matches, breach.cells))

    def matches(self, cell_id: str) -> bool:
        return bool(self.pattern.match(cell_id))

    @property
    def pattern(self) -> re.Pattern[str]:
        return _compiled(self.cell)

    def expired(self, today: date) -> bool:
        return self.until is not None and today > self.until


class Criteria(Model):
    """What results were judged against."""

    day: date = Field(description="In UTC. It decides which waivers have expired.")
    baseline: Baseline | None = None
    waivers: list[RecordedWaiver] = []


class Results(Model):
    format: Literal[1]
    complete: bool
    seed: int
    accel: str = Field(description="tcg. Earlier releases could also use kvm.")
    qemu: str
    sources: dict[str, str] = Field(default={}, description="What dmagate built QEMU and the tested kernel from.")
    kernel: KernelId
    plan: Plan | None = None
    shard: int | None = Field(default=None, ge=1, description="Set if these are the results of one shard.")
    claims: dict[str, Claims] = Field(default={}, description="By protection.")
    scenarios: dict[str, Description] = Field(default={}, description="Those of the plan, by name.")
    terms: Criteria | None = None
    causes: list[Breach] = Field(default=[], description="What the monitor found.")
    grouped: bool = Field(default=True, description="False if it was written before dmagate had the monitor.")
    coverage: dict[str, Covered] = Field(default={}, description="What ran of the tested code, by unit.")
    diff: list[Change] | None = Field(default=None, description="With --diff: what it changes, and whether that ran.")
    cells: list[Cell]

    @model_validator(mode="after")
    def _ids_differ(self) -> "Results":
        if len({cell.id for cell in self.cells}) != len(self.cells):
            raise ValueError("a cell appears twice")
        if self.plan and self.shard and self.shard > self.plan.shards:
            raise ValueError(f"its plan has no shard {self.shard}")
        return self

    @property
    def whole_plan(self) -> list[str]:
        """The ids of all shards."""
        return list(dict.fromkeys([*(self.plan.cells if self.plan else ()), *(cell.id for cell in self.cells)]))

    @property
    def settings(self) -> dict[str, str]:
        """What can change a verdict, beside the kernel."""
        found = {"QEMU": self.qemu, "--accel": self.accel, "--seed": str(self.seed)}
        if self.plan:
            found |= {"--append": self.plan.append, "--repeat": str(self.plan.repeat or "")}
        return found

    @property
    def planned(self) -> Sequence[str]:
        if not self.plan:
            return [cell.id for cell in self.cells]
        return shard_of(self.plan.cells, self.shard, self.plan.shards) if self.shard else self.plan.cells


def shard_of(ids: Sequence[str], number: int, count: int) -> Sequence[str]:
    """Shards are unbroken runs, so that the cells of one boot mostly stay together."""
    return ids[-(-len(ids) * (number - 1) // count) : -(-len(ids) * number // count)]
