"""A whole run: the cells, then the witnesses that they still need, then results.json."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from dmagate.cell.checkpoint import Checkpoint
from dmagate.cell.dispatch import dispatch
from dmagate.cell.plan import CellKey, why_not
from dmagate.cell.record import Record
from dmagate.cell.verdicts import blank, settle_misses
from dmagate.cell.witness import Question, Witnesses, unvouched
from dmagate.cell.work import Setup, Task, Workers
from dmagate.errors import SetupError
from dmagate.guest.lines import lines_of_frames
from dmagate.host import cache, progress
from dmagate.machine.tables import OFF
from dmagate.results import store
from dmagate.results.model import Cell, Results, Verdict
from dmagate.scenarios.definition import Scenario

ROUNDS = 3  # of questions on the kernel under test


class Run:
    def __init__(
        self,
        setup: Setup,
        reference: Callable[[], Setup],
        scenarios: Mapping[str, Scenario],
        found: Results,
        workers: Workers,
        out: Path,
        command_for: Callable[[CellKey], str],
    ) -> None:
        """`found` has the plan, and gets the cells. `reference` serves a user's scenario that hits nowhere else."""
        assert found.plan
        self._setup, self._open_reference, self._scenarios = setup, reference, scenarios
        self._found, self._plan, self._workers, self._out = found, found.plan, workers, out
        self._command_for = command_for
        self._witnesses = Witnesses()
        self._asked: dict[str, Cell] = {}  # by question
        self._open: list[Cell] = []  # have a blocked variant with no witness yet

    def _questions(self, cell: Cell) -> list[Question]:
        """All on the kernel under test. The user's arguments may turn a defence on, so the last goes without them."""
        scenario, given = self._scenarios[cell.scenario], self._plan.append
        appends = (given, f"{given} {scenario.witness_append}".strip(), scenario.witness_append)
        return [Question(self._setup, scenario, cell.device, append) for append in dict.fromkeys(appends)]

    @cached_property
    def _reference(self) -> Setup | None:
        if not self._setup.kernel.architecture.native:  # a hit on another architecture shows nothing about this aim
            return None
        try:
            with cache.building_nothing("linux", "sources"):
                return self._open_reference()
        except SetupError as error:  # the cells stay without a witness, and a failed gate stays failed
            progress.console.print(f"no witness is run on the reference kernel: {error}; see `dmagate build`")
            return None

    def _on_reference(self, cell: Cell) -> list[Question]:
        scenario = self._scenarios[cell.scenario]
        if scenario.shows_its_aim or "witness" in cell.evidence or not self._reference:
            return []
        return [Question(self._reference, scenario, cell.device, scenario.witness_append)]

    def _learn(self, question: Question, cell: Cell) -> None:
        self._witnesses.learn(question, cell)
        self._asked[question.key] = cell.model_copy(deep=True)

    def _vouch(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self._witnesses.vouch(cell, self._questions(cell))

    def _why_no_witness(self, cell: Cell, variant: str) -> str:
        if not (asked := self._asked.get(self._questions(cell)[0].key)):
            return "no witness: the run ended first"
        failed = asked.evidence.get("controls", {}).get(variant, {}).get("failed")
        why = f"its aim control failed: {failed}" if failed else asked.variants[variant].reason or asked.reason
        return f"no witness: {variant} did not hit {cell.device} under {OFF} ({why})"

    def _close(self, cell: Cell) -> Cell:
        """No more witnesses will come. For a user's scenario that has no control, one serves the whole cell."""
        self._witnesses.vouch(cell, self._questions(cell), finally_=True)
        lenient = (cell.hits or "witness" in cell.evidence) and not self._scenarios[cell.scenario].shows_its_aim
        for name, variant in unvouched(cell).items():
            if lenient:
                variant.witnessed = False
            else:
                variant.verdict, variant.reason = Verdict.INCONCLUSIVE, self._why_no_witness(cell, name)
        settle_misses(cell)
        return cell

    def _in_order(self, tasks: Iterable[Task]) -> list[Task]:
        """Within a boot, the checks of rules stay together, since they change the guest's CPUs."""
        boots: dict[str, list[Task]] = {}
        for task in tasks:
            boots.setdefault(task.key.boot, []).append(task)
        order = sorted(self._scenarios.values(), key=lambda scenario: (scenario.destructive, scenario.rule))
        places = {scenario.name: place for place, scenario in enumerate(order)}
        return [task for boot in boots.values() for task in sorted(boot, key=lambda task: places[task.key.scenario])]

    def _run_cells(self, keys: Sequence[CellKey]) -> None:
        tasks = []
        for key in keys:
            scenario = self._scenarios[key.scenario]
            if reason := why_not(scenario, key, self._setup.kernel):
                self._found.cells.append(blank(scenario, key, Verdict.NOT_APPLICABLE, reason))
            else:
                tasks.append(Task(key, self._plan.repeat, self._plan.append))
        ruled_out = len(self._found.cells)
        checkpoint = Checkpoint(self._found, self._out)
        checkpoint.save()  # an earlier, green file must not outlive a killed run

        def deliver(record: Record) -> None:
            cell, changed = record.cell, [record.cell]
            cell.evidence["command"] = self._command_for(
                CellKey(cell.scenario, cell.protection, cell.device, cell.iommu)
            )
            if cell.protection == OFF and not self._plan.repeat:
                self._learn(self._questions(cell)[0], cell)
                changed += [each for each in self._open if (each.scenario, each.device) == (cell.scenario, cell.device)]
            self._open.append(cell)
            self._found.cells.append(cell)
            self._vouch(changed)
            checkpoint.save(*(self._close(each.model_copy(deep=True)) for each in changed))
            update(len(self._found.cells) - ruled_out, len(tasks))
            record.save(self._out)

        with progress.step(f"running {len(tasks)} cell{'s' * (len(tasks) != 1)}") as update:
            dispatch(self._setup, self._in_order(tasks), self._workers, deliver)

    def _ask(self, questions: Iterable[Question]) -> None:
        unasked = {question.task.key.id: question for question in questions if question.key not in self._asked}
        if not unasked:
            return
        setup = next(iter(unasked.values())).setup
        tasks = self._in_order(question.task for question in unasked.values())
        workers = Workers(self._workers.jobs, self._workers.gateways)
        with progress.step(f"running witnesses for {len(tasks)} of them on {setup.kernel.release}"):
            dispatch(setup, tasks, workers, lambda record: self._learn(unasked[record.cell.id], record.cell))

    def _lacking(self, cell: Cell) -> list[Question]:
        """The questions that may yet give one of the cell's variants its witness."""
        names = unvouched(cell).keys()
        if not self._scenarios[cell.scenario].shows_its_aim and self._questions(cell)[0].key in self._asked:
            names = {}.keys() if "witness" in cell.evidence else names
        return [each for each in self._questions(cell) if names - self._witnesses.answers(each).keys()]

    def _run_witnesses(self) -> None:
        for _ in range(ROUNDS):
            waiting = ([each for each in self._lacking(cell) if each.key not in self._asked] for cell in self._open)
            self._ask([questions[0] for questions in waiting if questions])
            self._vouch(self._open)

        elsewhere = [
            (cell, question) for cell in filter(unvouched, self._open) for question in self._on_reference(cell)
        ]
        self._ask(question for _, question in elsewhere if not self._witnesses.answers(question))
        for cell, question in elsewhere:
            if hit := unvouched(cell).keys() & self._witnesses.answers(question).keys():
                self._witnesses.note(cell, question, hit)

    def _add_lines(self) -> None:
        """Once for all cells, since debug information takes seconds to open."""
        evidence = [cell.evidence for cell in self._found.cells]
        blocks = [block for each in evidence for block in (*each.get("traces", {}).values(), each.get("report", []))]
        try:
            lines = lines_of_frames(self._setup.kernel, {text for block in blocks for text in block})
        except SetupError as error:
            return progress.console.print(f"Note: the call traces have no files and lines, as {error}")
        for block in blocks:
            block[:] = (f"{text} {lines[text]}" if text in lines else text for text in block)

    def run(self, keys: Sequence[CellKey]) -> None:
        try:
            self._run_cells(keys)
            self._run_witnesses()
            self._add_lines()
            self._found.complete = len(self._found.cells) == len(keys)
        finally:
            for cell in self._open:
                self._close(cell)
            order = {key.id: place for place, key in enumerate(keys)}
            self._found.cells.sort(key=lambda cell: order[cell.id])
            store.save(self._found, self._out)
