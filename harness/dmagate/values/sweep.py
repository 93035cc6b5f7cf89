"""Tries false values for all that a driver reads from its device, each in a fork of the guest."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import product
from typing import NamedTuple

from dmagate.errors import Inconclusive
from dmagate.guest.driver import Driver
from dmagate.guest.effect import Effect
from dmagate.guest.extents import functions_of
from dmagate.machine import code
from dmagate.machine.console import first_report
from dmagate.results.causes import joined
from dmagate.results.coverage import Role
from dmagate.results.model import Breach
from dmagate.values import lies, workloads
from dmagate.values.branch import SECOND, Branch, Horizon, Value
from dmagate.values.effects import Effects, Trial
from dmagate.values.strategies import Strategy, Subject, each_of, earlier, guided, thoroughly
from dmagate.values.workloads import CUT, Phase

# dmapool's own words have their scenarios, and what a disk holds is no value of its controller's.
NOT_THE_DRIVER = re.compile(r"_*(dma_pool_|pool_block_|\w+_partition$|read_part_|efi_|is_gpt|is_pmbr)")
EARLIER = 3  # of the values that were true before
ENTRY = 16  # the most bytes, and reads, between two fields of a descriptor
WAYS = 3  # of those on which one field's lies lead the driver, that are tried with another's
HEADERS = 64  # bytes that a device may count beside a frame's
TRANSFERS = 48  # after which a trial of a plain run ends, as a SCSI host asks each of 256 targets
COMPARED = 4096  # accesses after a read, which is more than an unmap makes
MANY_BYTES = 4  # that one instruction reads of a buffer, which are then text
PATIENCE, WORK = SECOND // 2, SECOND // 4  # beyond what the honest device needs


Beside = tuple[Value, int] | None


class Plan(NamedTuple):
    value: Value
    strategy: Strategy
    beside: Beside = None  # another value that is false meanwhile


class Sweep:
    def __init__(self, driver: Driver, branch: Branch) -> None:
        self._session, self._branch = driver.session, branch
        self._parts = workloads.prepare(driver, branch)
        self._honest, _ = branch.play(self._parts, keep=False)
        spec, symbols = self._session.machine.spec, self._session.stops.symbols
        if report := first_report(self._honest.console, spec.architecture):
            raise Inconclusive(f"with an honest device, the kernel reported: {report[0]}")
        self._effects = Effects(spec, symbols, self._honest)
        self.causes: list[Breach] = []
        self.counts = Counter[str]()

    def _sites(self) -> list[list[Value]]:
        """The values, by the place in the code that reads them. A frame's own bytes are the network's."""
        spec, symbols = self._session.machine.spec, self._session.stops.symbols
        units = [unit for unit in code.tested_by(spec) if unit.role is Role.DRIVER]
        of_driver = {each.name for each in functions_of(units, symbols, spec.kernel)}
        sites: dict[tuple[object, ...], list[Value]] = {}
        bytes_read: dict[int, set[int]] = {}
        within = (each for each in self._honest.values if 0 < each.step <= len(self._parts))
        for value in sorted(within, key=lambda each: each.read):
            name, setting_up = symbols.name(value.pc), self._parts[value.step - 1].phase is Phase.SET_UP
            in_frame = value.source == "buffer" and spec.device.kind == "network" and name not in of_driver
            if value.source == "buffer" and value.size == 1:
                bytes_read.setdefault(value.pc, set()).add(value.offset)
            in_text = len(bytes_read.get(value.pc, ())) > MANY_BYTES
            if not in_frame and not in_text and not NOT_THE_DRIVER.match(name):
                ring = value.address - value.offset if value.source == "coherent" else 0
                sites.setdefault((self._effects.read_at(value), setting_up, value.place, ring), []).append(value)
        return list(sites.values())

    def _horizon(self, value: Value, number: int) -> Horizon:
        """A trial of I/O lasts one step more, and one of the set-up until the I/O after it is done."""
        parts, last = self._parts, value.step
        while last < len(parts) and parts[last].phase is Phase.IO:
            last += 1
            if parts[value.step - 1].phase is not Phase.SET_UP:
                break
        begin, end = self._honest.steps[value.step - 1], self._honest.steps[last]
        patience, work = end.clock - begin.clock + PATIENCE, 3 * (end.work - begin.work) + WORK
        brief = parts[value.step - 1].phase is Phase.SET_UP and not number
        return Horizon(last + 1, patience, work, TRANSFERS * (16 if number else 1), COMPARED // (4 if brief else 1))

    def _plain(self, site: list[Value]) -> Iterator[tuple[Value, Strategy]]:
        """This depends on no seed, so that two runs can be compared."""
        phases = {value.read: self._parts[value.step - 1].phase for value in site}
        usual = [value for value in site if phases[value.read] is not Phase.CLAIM]
        for value in site:
            if phases[value.read] is Phase.CLAIM and value.size > 1 and 0 <= value.truth % 4096 - CUT < HEADERS:
                lie = value.truth + self._parts[value.step - 1].surplus
                yield value, partial(Subject.tried, lie=lie % (1 << 8 * value.size))
        # A command of the shell's makes each trial long, and its answers hold many values.
        long = self._session.machine.spec.device.workload and site[0].source == "buffer"
        if usual and (long or phases[usual[0].read] is Phase.SET_UP):
            yield usual[0], partial(each_of, lies.few)
        elif usual:
            yield usual[0], thoroughly
            *before, last = usual
            if truths := [each.truth for each in before if each.truth != last.truth]:
                yield last, partial(each_of, lies.near)
                yield last, partial(earlier, list(dict.fromkeys(truths))[-EARLIER:])

    def _further(self, number: int, site: list[Value]) -> Iterator[tuple[Value, Strategy]]:
        value = site[(number - 1) % len(site)]
        if number <= len(site):
            yield value, thoroughly
        if number > 1:
            yield value, partial(guided, self._session.random)

    def _judge(self, subject: Subject) -> None:
        trials = [each for each in subject.trials.values() if each.outcome.heard or each.outcome.ending == "lost"]
        for trial in trials:
            if harm := self._effects.harm(trial, trials):
                self.causes.append(self._effects.cause(trial, harm))
            else:
                subject.harmless.append(trial)
        harmless = [each.outcome for each in subject.harmless]
        obeyed = any(each.parting is not None or each.moved for each in harmless)
        self.counts.update([each.ending for each in harmless], trials=len(trials), obeyed=obeyed)

    def _trial(self, value: Value, horizon: Horizon, beside: Beside, lie: int) -> Trial:
        self._session.machine.progress()
        return Trial(value, lie, self._branch.trial(value, lie, horizon, beside), beside)

    def _play(self, plans: Iterable[Plan], number: int) -> Iterator[Subject]:
        by_pause: dict[int, dict[object, list[Plan]]] = {}
        for plan in plans:  # bytes in a buffer are false from its first read on
            place = plan.value.address, plan.value.size, plan.beside and (plan.beside[0].address, plan.beside[1])
            by_pause.setdefault(plan.value.pause, {}).setdefault(place, []).append(plan)
        for pause in self._branch.pausing(self._parts, sorted(by_pause)) if by_pause else ():
            for alike in by_pause[pause].values():
                value, _, beside = alike[0]
                horizon = self._horizon(value, number)
                if not self._branch.trial(value, None, horizon, beside).heard:
                    raise Inconclusive(f"{self._effects.reader(value)} did not read its value again")
                subject = Subject(value, partial(self._trial, value, horizon, beside))
                for plan in alike:
                    plan.strategy(subject)
                self._judge(subject)
                yield subject

    def _pairs(self, subjects: Sequence[Subject]) -> Iterator[Plan]:
        """A flag may lead to code that uses another field of its descriptor, which has been read by then."""
        fields = [
            each
            for each in subjects
            if each.value.source == "coherent" and self._parts[each.value.step - 1].phase is Phase.IO
        ]
        for first, later in product(fields, repeat=2):
            distance = abs(first.value.address - later.value.address)
            near = first.value.step == later.value.step and 0 < later.value.read - first.value.read < ENTRY
            if near and 0 < distance < ENTRY:
                ways = {each.outcome.parting: each.lie for each in reversed(later.harmless)}
                for lie in [lie for parting, lie in ways.items() if parting is not None][-WAYS:]:
                    yield Plan(first.value, partial(each_of, lies.few), (later.value, lie))

    def run(self, number: int) -> None:
        """Round 0 is that of a plain run."""
        choose = partial(self._further, number) if number else self._plain
        if not (plans := [Plan(*each) for site in self._sites() for each in choose(site)]) and not number:
            raise Inconclusive("the driver read no value from its device")
        subjects = list(self._play(plans, number))
        self.counts["values"] = sum(any(each.outcome.heard for each in one.trials.values()) for one in subjects)
        list(self._play(self._pairs(subjects), number))


def false_values(driver: Driver, number: int) -> Effect:
    """One round of the sweep. Round 0 tries the edges of each value, and later ones more and more."""
    with closing(Branch(driver.session)) as branch:
        sweep = Sweep(driver, branch)
        sweep.run(number)
    driver.device.journal.causes = causes = joined(sweep.causes)
    counts = sweep.counts
    driver.device.note_own(f"reports {counts['trials']} false values")
    done = f"{counts['trials']} trials of {counts['values']} values"
    done += f", of which {hangs} hung" if (hangs := counts["idle"] + counts["busy"] + counts["stopped"]) else ""
    done += f", and QEMU's model failed in {counts['lost']}" if counts["lost"] else ""
    if causes:
        return Effect(True, f"{', '.join(dict.fromkeys(each.function for each in causes))} believed one in {done}")
    if not counts["obeyed"]:
        raise Inconclusive(f"the driver obeyed no value in {done}")
    return Effect(False, f"no harm in {done}", f"the driver obeyed {counts['obeyed']} values that did no harm")
