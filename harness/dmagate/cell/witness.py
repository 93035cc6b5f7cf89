"""Witnesses: what a scenario does where nothing claims to stop it, which is why its misses elsewhere mean something."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dmagate.builds import nic
from dmagate.cell import verdicts
from dmagate.cell.facts import CellFacts, Obstacle, Witness, WitnessResult
from dmagate.cell.plan import CellKey, why_not
from dmagate.cell.work import Setup, Task
from dmagate.errors import SetupError
from dmagate.host import cache
from dmagate.host.files import write_atomically
from dmagate.machine.tables import NO_IOMMU, OFF, Protection
from dmagate.scenarios.definition import Scenario

ANSWERS = TypeAdapter(dict[str, WitnessResult])


@dataclass(frozen=True)
class Question:
    """What do the variants of this cell do, with these kernel arguments?"""

    cell: CellKey
    append: str
    hits_count: bool = True  # or else only an aim control does, which explains a miss under any protection
    repeat: int | None = None

    @property
    def task(self) -> Task:
        return Task(self.cell, self.repeat, self.append)


def _many(scenario: Scenario) -> int:
    """Trials for a variant that hits by chance, once its usual ones have all missed and nothing explains that."""
    return 6 * scenario.trials


def _is_built_in(protection: Protection) -> bool:
    return not protection.defined_at and not protection.as_found


def _unclaiming(key: CellKey, scenario: Scenario, setup: Setup) -> Iterator[CellKey]:
    """The cell under each protection that does not claim its weakness, from its own down.

    One may stop more than it claims, as `untrusted` does on Linux 6.1, so the next follows. `off` shows less, since
    any address works there, and comes only if no built-in protection does.
    """
    name: str | None = key.protection
    built_in = False
    while name and (protection := setup.tables.protections[name]).iommu:
        weaker = CellKey(key.scenario, name, key.device, key.iommu)
        if scenario.weakness not in protection.claims and not why_not(scenario, setup.spec_of(weaker)):
            yield weaker
            built_in |= _is_built_in(protection)
        name = protection.extends
    if not built_in:
        yield CellKey(key.scenario, OFF, key.device, NO_IOMMU)


class Witnesses:
    """A miss that nothing explains is not remembered, so one unlucky run cannot spoil later ones."""

    def __init__(self, setup: Setup, scenarios: dict[str, Scenario], append: str) -> None:
        self._setup, self._scenarios, self._append = setup, scenarios, append
        self._questions: dict[CellKey, list[Question]] = {}
        self._answers: dict[Task, dict[str, WitnessResult]] = {}
        self._seen: dict[Task, CellFacts] = {}  # in this run

    def questions(self, key: CellKey) -> list[Question]:
        """In the order of asking. The user's arguments may turn a defence on, so the last goes without them."""
        if key not in self._questions:
            scenario = self._scenarios[key.scenario]
            cells, own = list(_unclaiming(key, scenario, self._setup)), scenario.witness_append
            both = f"{self._append} {own}".strip()
            appends = list(dict.fromkeys((self._append, both, own)))
            protections = self._setup.tables.protections
            near = next((n for n, cell in enumerate(cells) if _is_built_in(protections[cell.protection])), 0) + 1
            self._questions[key] = [Question(cell, append) for cell in cells[:near] for append in appends]
            if scenario.control and (off := CellKey(key.scenario, OFF, key.device, NO_IOMMU)) not in cells:
                self._questions[key] += [Question(off, append, False) for append in appends if own in append]
            if scenario.chancy:
                self._questions[key].append(Question(cells[0], both, repeat=_many(scenario)))
            self._questions[key] += [Question(cell, append) for cell in cells[near:] for append in appends]
        return self._questions[key]

    @cached_property
    def _machine(self) -> str:
        setup, stat = self._setup, self._setup.qemu.stat()
        qemu = f"{stat.st_size} {stat.st_mtime}"
        return cache.key(setup.kernel.sha256, setup.initramfs.parent.name, qemu, cache.harness_key())

    def _file(self, task: Task) -> Path:
        key, spec = task.key, self._setup.spec_of(task.key)
        parts = nic.SOURCE if spec.device.standalone else repr(spec.device), repr(spec.protection), key.id
        name = cache.key(self._machine, *parts, self._scenarios[key.scenario].source_key, task.append)
        return cache.root() / "witnesses" / name

    def _known(self, task: Task) -> dict[str, WitnessResult]:
        if task not in self._answers:
            self._answers[task] = {}
            with suppress(OSError, ValidationError):  # then it is asked again
                self._answers[task] = ANSWERS.validate_json(self._file(task).read_bytes())
        return self._answers[task]

    def learn(self, task: Task, facts: CellFacts) -> None:
        """From any cell that has run as a witness would."""
        key, scenario = task.key, self._scenarios[task.key.scenario]
        if (
            task.repeat not in (None, _many(scenario))
            or scenario.weakness in self._setup.spec_of(key).protection.claims
        ):
            return
        self._seen[task], known = facts, self._known(task)
        new = {
            name: each
            for name, each in verdicts.answers(facts, key.protection).items()
            if each.hit or name not in known
        }
        if not new.items() <= known.items():
            known |= new
            with suppress(SetupError):  # with a read-only cache, it is run again next time
                write_atomically(self._file(task), ANSWERS.dump_json(known))

    def _open(self, key: CellKey, variant: str) -> list[Question]:
        asked = self.questions(key)
        return [each for each in asked if each.task not in self._seen and variant not in self._known(each.task)]

    def _witness(self, key: CellKey, variant: str) -> Witness | None:
        """That there is no target is believed only once nothing else is left to ask."""
        found = [
            Witness(answer=answer, protection=question.cell.protection, append=question.append)
            for question in self.questions(key)
            if (answer := self._known(question.task).get(variant)) and (question.hits_count or not answer.hit)
        ]
        best = min(found, key=lambda each: (bool(each.answer.no_target), not each.answer.hit), default=None)
        return None if best and best.answer.no_target and self._open(key, variant) else best

    def _why_none(self, key: CellKey, variant: str) -> str:
        under = self.questions(key)[0]
        if self._open(key, variant) or not (facts := self._seen.get(under.task)):
            return "the run ended first"
        seen = facts.variants[variant]
        why = facts.failure or (facts.readback and facts.readback.problem) or f"no effect in {seen.trials} trials"
        if seen.obstacle:
            why = seen.obstacle.reason
        elif isinstance(seen.control, Obstacle):
            why = f"its aim control failed: {seen.control.reason}"
        return f"{variant} did not hit {key.device} under {under.cell.protection} ({why})"

    def of(self, key: CellKey, facts: CellFacts) -> verdicts.WitnessByVariant:
        return {name: self._witness(key, name) or self._why_none(key, name) for name in verdicts.unwitnessed(facts)}

    def next_task(self, key: CellKey, facts: CellFacts) -> Task | None:
        """The first that may yet give one of the cell's variants its witness."""
        waiting = (name for name in verdicts.unwitnessed(facts) if not self._witness(key, name))
        return next((question.task for name in waiting for question in self._open(key, name)), None)
