"""Tells each failure of a run as soon as it is known."""

from dmagate.cell.work import Stop
from dmagate.gate import criteria
from dmagate.gate.cases import Case, Status
from dmagate.gate.causes import may_yet_be_excused
from dmagate.gate.rules import judge_part
from dmagate.host import progress
from dmagate.reports.leads import Lead
from dmagate.reports.wording import plain
from dmagate.results.model import Cell, Results, Verdict


class Watcher:
    """Is shown each cell as it ends. It tells only what no later cell can take back."""

    def __init__(self, run: Results, *, fail_fast: bool) -> None:
        self._run, self._fail_fast, self._criteria = run, fail_fast, criteria.of(run)
        self._pending = set(run.planned).difference(run.plan.ruled_out if run.plan else ())
        self._with_causes: dict[str, dict[str, Cell]] = {}  # by boot and id
        self._waiting: set[str] = set()  # the boots in which a failure may yet be excused
        self._told: set[str] = set()

    def _failures(self, cell: Cell) -> list[Case]:
        earlier = self._with_causes.setdefault(boot := cell.id.removeprefix(cell.scenario), {})
        earlier |= {cell.id: cell} if cell.causes else {}
        suspect = cell.causes or cell.verdict is Verdict.EXPOSED
        if boot not in self._waiting and not (suspect and judge_part(self._run, [cell]).having(Status.FAILS)):
            return []
        failing = judge_part(self._run, list((earlier | {cell.id: cell}).values())).having(Status.FAILS)
        unsure, waivers = set(), self._criteria.waivers
        for case in failing:
            if case.breach and may_yet_be_excused(case.breach, self._criteria, self._pending):
                self._waiting.add(boot)
                # The user's waiver for a cause may excuse its cells too.
                unsure |= {case.id, *(case.breach.cells if any(w.cause and not w.shipped for w in waivers) else ())}
        return sorted((case for case in failing if case.id not in unsure), key=lambda case: not case.breach)

    def __call__(self, cell: Cell) -> None:
        self._pending.discard(cell.id)
        if new := [case for case in self._failures(cell) if case.name not in self._told]:
            lead = Lead(new[0], ())
            at = "".join(f"; at {frame}" for frame in lead.blame.frames[:1])
            more = f"; and {len(new) - 1} more" if len(new) > 1 else ""
            progress.console.print(plain(f"Found: {lead.title}: {lead.first.why}{at}{more}"))
            self._told |= {case.name for case in new}
            if self._fail_fast:
                raise Stop("--fail-fast ends the run here")
