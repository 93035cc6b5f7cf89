"""Witnesses: what a scenario shows under `off`, which is why its misses elsewhere mean something."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from dmagate.builds import nic
from dmagate.cell.plan import CellKey
from dmagate.cell.work import Setup, Task
from dmagate.errors import SetupError
from dmagate.host import cache
from dmagate.host.files import write_atomically
from dmagate.machine.tables import DEVICES, NO_IOMMU, OFF
from dmagate.results.model import Cell, VariantOutcome, Verdict
from dmagate.scenarios.definition import Scenario


class Answer(BaseModel):
    """What one variant showed. With neither a control nor a missing target, it hit."""

    missed: bool = False  # in some of its trials
    control: str = ""
    no_target: str = ""

    @property
    def hit(self) -> bool:
        return not (self.control or self.no_target)


ANSWERS = TypeAdapter(dict[str, Answer])


@dataclass(frozen=True)
class Question:
    """What do this scenario's variants do to this device under `off`, on this kernel with these arguments?"""

    setup: Setup
    scenario: Scenario
    device: str
    append: str

    @property
    def task(self) -> Task:
        return Task(CellKey(self.scenario.name, OFF, self.device, NO_IOMMU), None, self.append)

    @property
    def key(self) -> str:
        setup, stat = self.setup, self.setup.qemu.stat()
        machine = (setup.kernel.sha256, setup.initramfs.parent.name, f"{stat.st_size} {stat.st_mtime}", setup.accel)
        model = nic.SOURCE if DEVICES[self.device].standalone else DEVICES[self.device].model_dump_json()
        return cache.key(*machine, model, cache.harness_key(), self.scenario.source_key, self.device, self.append)


def unvouched(cell: Cell) -> dict[str, VariantOutcome]:
    return {name: v for name, v in cell.variants.items() if v.verdict is Verdict.BLOCKED and not v.witnessed}


class Witnesses:
    """A miss that nothing explains is not remembered, so one unlucky run cannot spoil later ones."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[str, Answer]] = {}

    @staticmethod
    def _file(question: Question) -> Path:
        return cache.root() / "witnesses" / question.key

    def answers(self, question: Question) -> dict[str, Answer]:
        if (key := question.key) not in self._answers:
            self._answers[key] = {}
            with suppress(OSError, ValidationError):  # then it is asked again
                self._answers[key] = ANSWERS.validate_json(self._file(question).read_bytes())
        return self._answers[key]

    def learn(self, question: Question, cell: Cell) -> None:
        """`cell` has run under `off`, with no fewer trials than its scenario asks for."""
        known, controls = self.answers(question), cell.evidence.get("controls", {})
        new = {name: Answer(**found) for name, found in controls.items() if name not in known and "failed" not in found}
        new |= {name: Answer(missed=v.hits < v.trials) for name, v in cell.variants.items() if v.hits}
        if not new.items() <= known.items():
            known |= new
            with suppress(SetupError):  # with a read-only cache, it is run again next time
                write_atomically(self._file(question), ANSWERS.dump_json(known))

    def vouch(self, cell: Cell, questions: Iterable[Question], *, finally_: bool = False) -> None:
        """Give each blocked variant its witness. That it has no target is believed only `finally_`, if none has hit."""
        for question in questions:
            answers, scenario = self.answers(question), question.scenario
            arguments = f", booted with {question.append}" * bool(question.append)
            for name, outcome in unvouched(cell).items():
                if not (answer := answers.get(name)):
                    continue
                if answer.no_target:
                    if finally_:
                        outcome.verdict, outcome.reason = Verdict.NOT_APPLICABLE, answer.no_target
                        outcome.no_target = True
                elif answer.missed and outcome.trials < (needed := scenario.trials_of(name)):
                    outcome.verdict = Verdict.INCONCLUSIVE
                    outcome.reason = f"it hits only in some trials, so {outcome.trials} are too few; it needs {needed}"
                else:
                    outcome.witnessed = True
                    outcome.witness = f"hit under {OFF}" if answer.hit else f"aim control under {OFF}: {answer.control}"
                    outcome.witness += arguments
                    self.note(cell, question, [name])

    @staticmethod
    def note(cell: Cell, question: Question, variants: Iterable[str]) -> None:
        kernel = question.setup.kernel
        seen = {"release": kernel.release, "sha256": kernel.sha256, "append": question.append, "variants": []}
        witness = cell.evidence.setdefault("witness", seen)
        witness["variants"] = sorted({*witness["variants"], *variants})
