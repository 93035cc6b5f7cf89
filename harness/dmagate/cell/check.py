"""Runs the one cell of `dmagate check` on a guest, and returns what it saw. It gives no verdict."""

from dmagate.cell.facts import CommandFacts, Obstacle
from dmagate.cell.guests import GuestCache
from dmagate.cell.plan import CellKey
from dmagate.cell.readback import PROBE, read_back
from dmagate.cell.record import OUTPUT, Record
from dmagate.cell.trials import CellRun
from dmagate.cell.visit import Visit
from dmagate.errors import Inconclusive, Missing, NotApplicable
from dmagate.host import cache
from dmagate.machine.console import WIDTH
from dmagate.machine.spec import Spec
from dmagate.machine.tables import Weakness
from dmagate.results.model import CHECK
from dmagate.scenarios.command import Command, CommandRunner, machine_for
from dmagate.scenarios.definition import Scenario, Variant

VARIANT = "monitor"
STEPS = 8  # a command may take as long as this many steps
SHOWN = 40  # lines of its output
# With this set, no log level that the command chooses keeps a bug report from the console.
IGNORE_LOGLEVEL = "/sys/module/printk/parameters/ignore_loglevel"


def scenario_of(command: str) -> Scenario:
    """Its entry in the plan. It has no trial, since `CheckRun` runs the command."""
    return Scenario(
        trial=NotImplemented,
        weakness=Weakness.UNMAPPED,
        effect="a rule was broken",
        guards=(),
        variants=[Variant(VARIANT)],
        needs=(),
        trials=1,
        slow=False,
        destructive=False,
        witness_append="",
        name=CHECK,
        summary=f"Run a command under the monitor, and then unbind the driver. The command is: {command}",
        source_key=cache.key(command),
    )


def excerpt(output: bytes) -> list[str]:
    """Its start and its end, where a test says what it is and how it went."""
    lines = output.decode(errors="replace").splitlines()
    if (more := len(lines) - SHOWN) > 1:
        lines[SHOWN // 4 : SHOWN // 4 + more] = [f"... {more} more lines are in the cell's {OUTPUT}"]
    return [line if len(line) <= WIDTH else f"{line[:WIDTH]}..." for line in lines]


class CheckRun(CellRun):
    def __init__(self, guests: GuestCache, spec: Spec, command: Command, key: CellKey, repeat: int | None) -> None:
        super().__init__(guests, machine_for(spec), scenario_of(command.text), key, repeat)
        self._command, self._output = command, bytearray()
        self._note(command=CommandFacts(wanted=repeat or 1, limit=STEPS * spec.limits.step))

    def _note_command(self, **facts: object) -> None:
        known = self._record.facts
        assert known.command
        self._record.facts = known.model_copy(update={"command": known.command.model_copy(update=facts)})

    def _run_command(self, visit: Visit, runner: CommandRunner) -> None:
        guest, planned, statuses = visit.guest, self._record.facts.command, list[int | None]()
        assert guest.dma_monitor and planned
        accesses, loans, modules = guest.device.mark(), guest.dma_monitor.loans, runner.modules()
        if not loans:
            raise Inconclusive(f"the driver of {self._key.device} lends it nothing through the DMA API")
        if guest.exists(IGNORE_LOGLEVEL):
            guest.agent.write_file(IGNORE_LOGLEVEL, "1")
        try:
            while len(statuses) < planned.wanted and not any(status != 0 for status in statuses):
                statuses.append(runner.run(planned.limit, self._output.extend))
                self._note_command(statuses=tuple(statuses))
            if self._command.failing and set(statuses) == {0}:
                for turn, failing in enumerate(guest.dma_monitor.failing_in_turn()):
                    with failing:
                        ended = runner.run(planned.limit, self._output.extend) is not None
                    self._note_command(failed_maps=turn, statuses=(*statuses, *([] if ended else [None])))
                    if not ended:
                        break
        except Inconclusive as error:
            raise Inconclusive(f"the guest was lost while the command ran: {error}") from error
        self._note_command(accesses=guest.device.mark() - accesses, loans=guest.dma_monitor.loans - loans)
        if runner.modules() - modules:
            guest.stops.forget()

    def _end(self, visit: Visit, runner: CommandRunner) -> None:
        guest, monitor = visit.guest, visit.guest.dma_monitor
        assert monitor
        unbinds, bound = monitor.unbinds, runner.bound
        if bound and not visit.facts.readback.problem and (now := read_back(guest)).mode != visit.facts.readback.mode:
            self._note(failure=f"the command changed the protection from {visit.facts.readback.mode} to {now.mode}")
        runner.unbind()
        self._note_command(unbound=monitor.unbinds > (unbinds if bound else self._unbinds))

    def _variants(self) -> None:
        if self._record.facts.variants[VARIANT].obstacle:
            return
        try:
            self._visits.append(visit := Visit(self._guests, self._spec, self._scenario, driven=False))
            self._guests.spent, guest = True, visit.guest
            (runner := CommandRunner(guest, self._command)).set_up()
        except (Missing, NotApplicable) as error:
            self._note_variant(VARIANT, obstacle=Obstacle.of(error))
            return
        assert guest.dma_monitor
        self._unbinds = guest.dma_monitor.unbinds
        self._note_command(unconfined=guest.device.route(PROBE).physical == PROBE)
        self._run_command(visit, runner)
        self._end(visit, runner)

    def run(self) -> Record:
        record = super().run()
        record.output = bytes(self._output)
        record.evidence["output"] = excerpt(record.output)
        return record
