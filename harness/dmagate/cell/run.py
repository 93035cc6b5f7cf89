"""A whole run: the cells, then the witnesses that they still need, then results.json."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dmagate.cell import guards, patched, verdicts
from dmagate.cell.coverage import Coverage
from dmagate.cell.dispatch import dispatch
from dmagate.cell.facts import CellFacts, Witness, WitnessResult
from dmagate.cell.guests import GuestCache
from dmagate.cell.plan import CellKey, why_not
from dmagate.cell.record import Record
from dmagate.cell.schedule import divided, in_order
from dmagate.cell.twins import Twins
from dmagate.cell.witness import Witnesses
from dmagate.cell.work import Setup, Stop, Task, Workers
from dmagate.errors import SetupError
from dmagate.guest.coverage import Sample
from dmagate.guest.lines import lines_of_frames
from dmagate.host import progress
from dmagate.host.files import write_atomically
from dmagate.results import store
from dmagate.results.causes import joined
from dmagate.results.model import Cell, Description, Results, Verdict
from dmagate.scenarios.definition import Scenario

Inspect = Callable[[Cell, GuestCache], None]


def _counted(tasks: Sequence[Task], scenarios: Mapping[str, Scenario]) -> list[Task]:
    """A guest is asked for its coverage when it is done, and before the cells that may end its QEMU."""
    kinds = [(task.boot, scenarios[task.key.scenario].destructive) for task in tasks]
    ends = (ours != following for ours, following in zip_longest(kinds, kinds[1:]))
    return [replace(task, counted=True, last=last) for task, last in zip(tasks, ends, strict=True)]


@dataclass(frozen=True)
class _Ran:
    facts: CellFacts
    evidence: dict[str, Any]


class Checkpoint:
    """Keeps results.json up to date while cells arrive, so that they outlive a run that is killed.

    A cell is encoded once, since encoding them all after each would take as long as running them.
    """

    def __init__(self, found: Results, out: Path) -> None:
        self._file, self._found = out / store.FILE, found
        self._head = json.dumps(found.model_dump(mode="json", exclude={"cells", "causes"})).removesuffix("}")
        self._cells: dict[str, str] = {}

    def save(self, *cells: Cell) -> None:
        self._cells |= {cell.id: json.dumps(cell.model_dump(mode="json")) for cell in cells}
        causes, all_cells = (each.model_dump_json() for each in self._found.causes), self._cells.values()
        text = f'{self._head},"causes":[{",".join(causes)}],"cells":[{",".join(all_cells)}]}}\n'
        write_atomically(self._file, text.encode())


class Run:
    def __init__(
        self,
        setup: Setup,
        scenarios: dict[str, Scenario],
        found: Results,
        workers: Workers,
        out: Path,
        command_for: Callable[[CellKey], str],
        inspect: Inspect | None = None,
        watch: Callable[[Cell], None] = lambda _: None,
        *,
        hasty: bool = False,
        sharing: bool = False,
    ) -> None:
        """`found` has the plan, and gets the cells.

        Once a cell is on record, `inspect` is shown it with its guest. Then `watch` is, which may raise `Stop`.
        If `hasty`, that is likely. `sharing` says that the kernel is one whose `twins` are known.
        """
        assert found.plan
        self._setup, self._scenarios, self._found, self._plan = setup, scenarios, found, found.plan
        self._workers, self._out, self._command_for, self._inspect = workers, out, command_for, inspect
        self._watch, self._hasty, self._sharing = watch, hasty, sharing and not inspect
        self._witnesses = Witnesses(setup, scenarios, found.plan.append)
        self._ran: dict[tuple[str, str], dict[CellKey, _Ran]] = {}  # by scenario and device
        self._cells: dict[str, Cell] = {}
        planned = {name.rsplit(".", 3)[0] for name in found.plan.cells}
        found.scenarios = {
            name: Description(summary=" ".join(each.summary.split()), effect=each.effect)
            for name, each in scenarios.items()
            if name in planned
        }
        self._checkpoint = Checkpoint(found, out)
        self._coverage = Coverage(setup.kernel)

    def _judged(self, key: CellKey, ran: _Ran, witnesses: verdicts.WitnessByVariant) -> Cell:
        cell = verdicts.judge(ran.facts, self._scenarios[key.scenario], key, witnesses)
        cell.guards, cell.evidence = guards.concerning(cell.guards, key, self._setup.tables), dict(ran.evidence)
        blocked = (witnesses.get(name) for name, each in cell.variants.items() if each.verdict is Verdict.BLOCKED)
        if first := next((each for each in blocked if isinstance(each, Witness)), None):
            kernel, names = self._setup.kernel, [name for name in witnesses if cell.variants[name].witnessed]
            cell.evidence["witness"] = {"release": kernel.release, "sha256": kernel.sha256, "variants": sorted(names)}
            cell.evidence["witness"] |= {"protection": first.protection, "append": first.append}
        return cell

    def _learn(self, task: Task, facts: CellFacts) -> None:
        """Judge anew the cells to which these facts may matter."""
        self._witnesses.learn(task, facts)
        changed = [
            self._judged(key, ran, self._witnesses.of(key, ran.facts))
            for key, ran in self._ran[task.key.scenario, task.key.device].items()
            if key.id not in self._cells or self._cells[key.id].verdict is not Verdict.BLOCKED
        ]
        self._cells |= {cell.id: cell for cell in changed}
        self._checkpoint.save(*changed)

    def _keep(self, task: Task, record: Record) -> _Ran:
        key, command = task.key, self._command_for(task.key)
        ran = _Ran(record.facts, record.whole_evidence() | {"command": command})
        self._ran.setdefault((key.scenario, key.device), {})[key] = ran
        if record.facts.causes:
            self._found.causes = joined([*self._found.causes, *record.facts.causes])
        for sample in record.samples:
            self._coverage.add(Sample.model_validate_json(sample))
        self._cells.pop(key.id, None)
        self._learn(task, record.facts)
        record.save(self._out, command)
        return ran

    def _witnessed(self, task: Task, record: Record) -> None:
        """More trials of one of the run's own cells are no witness for it: what hits there, exposes it."""
        earlier = self._ran[task.key.scenario, task.key.device].get(task.key)
        if earlier and task.append == self._plan.append and any(each.hits for each in record.facts.variants.values()):
            hit = {name: each for name, each in earlier.facts.variants.items() if each.hits}
            record.facts = record.facts.model_copy(update={"variants": record.facts.variants | hit})
            self._keep(task, record)
            self._watch(self._cells[task.key.id])
        else:
            self._learn(task, record.facts)

    def _in_order(self, tasks: Sequence[Task]) -> list[Task]:
        return in_order(tasks, self._scenarios, self._setup.tables, self._hasty)

    def _run_cells(self, keys: Sequence[CellKey]) -> None:
        tasks = []
        for key in keys:
            scenario = self._scenarios[key.scenario]
            if reason := why_not(scenario, self._setup.spec_of(key)):
                self._cells[key.id] = verdicts.blank(scenario, key, Verdict.NOT_APPLICABLE, reason)
            else:
                tasks.append(Task(key, self._plan.repeat, self._plan.append))
        ruled_out, guests = len(self._cells), self._workers.guests
        self._checkpoint.save(*self._cells.values())  # an earlier, green file must not outlive a killed run

        def deliver(task: Task, record: Record) -> None:
            twins.note(record)
            key, ran = task.key, self._keep(task, record)
            update(len(self._cells) - ruled_out, len(tasks))
            if self._inspect:  # a witness that is yet to come is no reason to look at the guest
                assumed = Witness(answer=WitnessResult(), protection=key.protection)
                self._inspect(self._judged(key, ran, dict.fromkeys(verdicts.unwitnessed(ran.facts), assumed)), guests)
            self._watch(self._cells[key.id])

        workers = replace(self._workers, jobs=1, gateways=()) if self._inspect else self._workers

        def run(some: Sequence[Task]) -> None:
            counted = _counted(divided(some, workers.count), self._scenarios)
            dispatch(self._setup, counted, workers, lambda done: deliver(*done))

        tasks = self._in_order(tasks)
        twins = Twins(tasks if self._sharing else [])
        with progress.step(f"running {len(tasks)} cell{'s' if len(tasks) != 1 else ''}") as update:
            waiting = set(twins.waiting)
            run([task for task in tasks if task not in waiting])
            shared = dict(twins.shared())
            for task, record in shared.items():
                if record:
                    deliver(task, record)
            run([task for task, record in shared.items() if not record])

    def _witness_tasks(self) -> list[Task]:
        cells = (cell for alike in self._ran.values() for cell in alike.items())
        wanted = filter(None, (self._witnesses.next_task(key, ran.facts) for key, ran in cells))
        return self._in_order(list(dict.fromkeys(wanted)))

    def _run_witnesses(self) -> None:
        while tasks := self._witness_tasks():
            under = ", ".join(dict.fromkeys(task.key.protection for task in tasks))
            with progress.step(f"running witnesses for {len(tasks)} of them under {under}"):
                dispatch(self._setup, tasks, self._workers, lambda done: self._witnessed(*done))

    def _add_lines(self) -> None:
        """Once for all cells, since debug information takes seconds to open."""
        evidence = [cell.evidence for cell in self._cells.values()]
        blocks = [block for each in evidence for block in (*each.get("traces", {}).values(), each.get("report", []))]
        blocks += [block for each in self._found.causes for block in each.traces.values()]
        try:
            lines = lines_of_frames(self._setup.kernel, {text for block in blocks for text in block})
        except SetupError as error:
            return progress.console.print(f"Note: the call traces have no files and lines, as {error}")
        for block in blocks:
            block[:] = (f"{text} {lines[text]}" if text in lines else text for text in block)

    def run(self, keys: Sequence[CellKey], diffed: patched.Diffed | None = None) -> None:
        try:
            self._run_cells(keys)
            self._found.coverage = self._coverage.by_unit()
            self._found.diff = list(patched.changes(diffed, self._coverage)) if diffed else None
            self._run_witnesses()
            self._add_lines()
            self._found.complete = len(self._cells) == len(keys)
        except Stop as why:
            progress.console.print(f"Note: {why}")
            self._add_lines()
        finally:
            self._found.cells = [self._cells[key.id] for key in keys if key.id in self._cells]
            store.save(self._found, self._out)
