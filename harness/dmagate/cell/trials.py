"""Runs one cell: controls, trials, controls again. The witness is the run's business."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dmagate.cell.console import Excerpt
from dmagate.cell.guests import Breakdown, GuestCache
from dmagate.cell.plan import CellKey, why_not_variant
from dmagate.cell.readback import PROBE, Readback
from dmagate.cell.record import Record
from dmagate.cell.trial import Result, run_trial
from dmagate.cell.verdicts import blank, settle_misses, withhold
from dmagate.devices.adversary import Journal
from dmagate.errors import GuestLost, Inconclusive, NotApplicable
from dmagate.guest import traces
from dmagate.guest.effect import Effect
from dmagate.machine.spec import Spec
from dmagate.machine.tables import OFF
from dmagate.results.model import Cell, VariantOutcome, Verdict
from dmagate.scenarios.definition import Scenario, Variant
from dmagate.scenarios.guest import Guest

MAX_REASON = 400


def _evidence(variant: Variant, effect: Effect, journal: Journal) -> dict[str, Any]:
    ledger = [
        {"address": f"{access.span.address:#x}", "length": access.span.length, "write": access.write}
        for access in journal.ledger
    ]
    found = {"detail": effect.detail, "told": sorted(journal.told), "packet": journal.packet, "ledger": ledger}
    return {"variant": variant.name, "hit": effect.seen, "actions": list(journal.actions)} | found


def _culprits(guest: Guest, result: Result) -> dict[str, Any]:
    """A guest that the hit has spoilt is not asked for the symbols of its latest module."""
    hit = guest.device.journal.hit
    symbols = hit and (guest.stops.symbols if result.alive else guest.stops.known)
    return traces.explain(symbols, *hit, guest.machine.spec.architecture) if symbols and hit else {}


class CellRun:
    def __init__(
        self, guests: GuestCache, spec: Spec, scenario: Scenario, key: CellKey, seed: int, repeat: int | None
    ) -> None:
        self._guests, self._spec, self._scenario, self._key = (
            guests,
            replace(spec, spares=True, traced=True),
            scenario,
            key,
        )
        self._seed, self._repeat = seed, repeat
        self._record = Record(blank(scenario, key, Verdict.INCONCLUSIVE, ""))
        self._guest: Guest | None = None  # once its first controls have been run
        self._excerpt: Excerpt | None = None  # of the console of the guest that had the first hit, or else the last
        self._readback: Readback | None = None
        self._overflows = self._reports = 0
        self._crash = ""
        self._failure: Breakdown | None = None  # of a guest whose place another took

    def _sound_guest(self) -> Guest:
        earlier, self._readback = self._readback, None  # a boot that fails has read nothing back
        guest, readback = self._guests.guest(self._spec)
        self._readback = earlier if earlier and earlier.problem else readback
        guest.ready_for(rule=self._scenario.rule)
        # The last cell's closing controls serve, since nothing has run since.
        if self._guests.checked is not guest or (self._guests.ran_rule and not self._scenario.rule):
            self._controls(guest, "before")
        return guest

    def _any_guest(self) -> Guest:
        """A kernel whose driver does not work may break a rule all the same. Nothing in it counts as blocked."""
        if not self._guests.is_broken(self._spec):
            try:
                return self._sound_guest()
            except Inconclusive as error:
                self._drop_guest()
                self._guests.broken = Breakdown(str(error), self._guests.last_words)
        self._failure = self._failure or self._guests.broken
        guest, self._readback = self._guests.guest(self._spec, driven=False)
        guest.ready_for(rule=True)
        return guest

    def _checked_guest(self) -> Guest:
        if not self._guest:
            self._guest = guest = self._any_guest() if self._scenario.rule else self._sound_guest()
            self._guests.checked, self._guests.ran_rule = None, self._scenario.rule
            if not self._hits():
                self._excerpt = Excerpt(guest.machine.console)
            guest.random.seed(f"{self._seed} {self._key.id}")
            self._overflows, self._reports = guest.device.route(PROBE).overflows, len(guest.machine.console.reports)
        return self._guest

    def _controls(self, guest: Guest, when: str) -> None:
        overflows = guest.device.route(PROBE).overflows if when == "before" else self._overflows
        try:
            if when == "before" or not self._scenario.rule:  # whose every trial has a control of its own
                guest.check()
        except Inconclusive as error:
            raise Inconclusive(f"the controls {when} the trials failed: {error}") from error
        if guest.device.route(PROBE).overflows != overflows:
            raise Inconclusive("the IOTLB overflowed, which may have closed a window")

    def _drop_guest(self) -> None:
        self._guests.look()
        self._record.keep_logs(self._guests)
        self._guests.discard()
        self._guest = None

    def _require_no_report(self, guest: Guest) -> None:
        if late := guest.machine.console.reports[self._reports :]:
            raise GuestLost(f"the kernel reported a bug that no trial accounts for: {late[0]}")

    def _trials(self, variant: Variant, outcome: VariantOutcome, *, until_hit: bool) -> None:
        scenario, usual = self._scenario, self._scenario.trials_of(variant.name)
        wanted, controls, details = self._repeat or usual, list[str](), list[str]()
        while outcome.trials < (
            max(wanted, usual) if (scenario.chancy or scenario.rule) and not outcome.hits else wanted
        ):
            guest = self._checked_guest()
            guest.trial = outcome.trials
            first = not self._hits() and self._spec.accel == "tcg"
            result = run_trial(guest, scenario.trial, variant.value, destructive=scenario.destructive, tracing=first)
            effect = result.effect
            outcome.trials += 1
            outcome.hits += effect.seen
            controls.append(effect.control)
            if outcome.trials == 1 or (effect.seen and outcome.hits == 1):
                self._record.ledgers[variant.name] = _evidence(variant, effect, guest.device.journal)
                self._record.frames += guest.machine.capture
            if effect.seen and first:
                self._record.cell.evidence |= {"target": scenario.target, **_culprits(guest, result)}
            if scenario.rule and outcome.hits == effect.seen:
                details = [effect.detail] if effect.seen else [*details, effect.detail]
                outcome.reason = "; ".join(dict.fromkeys(filter(None, details)))[:MAX_REASON]
            if result.crash:
                self._crash = effect.detail
            if not result.alive:
                self._drop_guest()
            if effect.seen and (until_hit or not result.alive):
                break
        if not outcome.hits and all(controls):
            outcome.witnessed, outcome.witness = True, f"aim control in each trial: {controls[0]}"

    def _aim_control(self, variant: Variant) -> dict[str, str]:
        """What a variant's control shows. It runs under `off`, once the variant has missed there."""
        assert self._scenario.control
        guest = self._checked_guest()
        try:
            result = run_trial(guest, self._scenario.control, variant.value, destructive=False)
            if result.crash or not result.effect.seen:
                raise Inconclusive(result.effect.detail if result.crash else "it had no effect")
            if self._scenario.destructive:
                guest.driver.reset()
            return {"control": result.effect.detail or "it had its effect"}
        except NotApplicable as error:
            return {"no_target": str(error)}
        except Inconclusive as error:
            self._drop_guest()
            self._checked_guest()  # for the closing controls
            return {"failed": str(error)}

    def _variant(self, variant: Variant, outcome: VariantOutcome, *, until_hit: bool) -> None:
        self._checked_guest()
        try:
            self._trials(variant, outcome, until_hit=until_hit)
            outcome.verdict = Verdict.BLOCKED
        except NotApplicable as error:
            if outcome.trials:
                raise
            outcome.verdict, outcome.reason = Verdict.NOT_APPLICABLE, str(error)
        finally:
            if outcome.hits:
                outcome.verdict = Verdict.EXPOSED
        # A hit says more than a control, so the arguments that may bring one about are tried first.
        last_resort = self._key.protection == OFF and self._scenario.witness_append in self._spec.append
        if outcome.verdict is Verdict.BLOCKED and self._scenario.control and last_resort:
            self._record.cell.evidence.setdefault("controls", {})[variant.name] = self._aim_control(variant)

    def _all_variants(self, until_hit: bool) -> None:
        spare_boots = self._scenario.rule  # a later variant may show the breach that made an earlier one fail
        for variant in self._scenario.variants:
            outcome = self._record.cell.variants[variant.name]
            try:
                if outcome.verdict is not Verdict.NOT_APPLICABLE:
                    self._variant(variant, outcome, until_hit=until_hit)
            except Inconclusive as error:
                if not spare_boots or not self._guest or self._hits():
                    raise
                self._drop_guest()
                self._failure = self._failure or Breakdown(str(error), self._guests.last_words)
                spare_boots = False

        if (guest := self._guest) and not self._failure:
            self._controls(guest, "after")
            self._require_no_report(guest)
            self._guests.checked = guest

    def _hits(self) -> int:
        return sum(each.hits for each in self._record.cell.variants.values())

    def _conclude(self, failure: str) -> None:
        cell, outcomes = self._record.cell, self._record.cell.variants.values()
        cell.trials, cell.hits = sum(each.trials for each in outcomes), self._hits()
        trials = list(self._record.ledgers.values())
        shown: dict[str, Any] = next((trial for trial in trials if trial["hit"]), trials[-1] if trials else {})
        cell.evidence |= shown | (self._excerpt.evidence() if self._excerpt else {})
        if failure or not self._excerpt:  # the cause may lie in the boot, or in QEMU's own last words
            cell.evidence["console"] = (self._failure or self._guests).last_words

        for outcome in outcomes:
            if outcome.verdict is Verdict.INCONCLUSIVE:
                outcome.reason = failure
        if cell.hits:
            mappings = {action["mapping"] for action in shown["actions"] if action["accepted"]} - {"other memory"}
            how = f"; mapping: {', '.join(sorted(mappings))}" if mappings and not self._scenario.rule else ""
            effect = self._crash or self._scenario.effect
            cell.verdict, cell.reason = (Verdict.EXPOSED, f"{effect} ({cell.hits} of {cell.trials} trials{how})")
        else:
            cell.verdict, cell.reason = Verdict.BLOCKED, f"no effect in {cell.trials} trials"
        if failure:
            withhold(cell, failure)
            cell.evidence["failure"] = failure
        settle_misses(cell)

        if self._readback:
            cell.mode, cell.in_force = self._readback.mode, not self._readback.problem
            cell.evidence["read_back"] = self._readback.found
            if self._readback.problem:
                withhold(cell, self._readback.problem)
                if cell.hits:
                    cell.reason += f"; {self._readback.problem}"

    def run(self, *, inspect: Callable[[Cell, GuestCache], None] | None = None) -> Record:
        cell, failure, started = self._record.cell, "", time.monotonic()
        for variant in self._scenario.variants:
            reason = why_not_variant(variant, self._key, self._spec.kernel)
            verdict = Verdict.NOT_APPLICABLE if reason else Verdict.INCONCLUSIVE
            cell.variants[variant.name] = VariantOutcome(verdict=verdict, reason=reason)
        try:
            self._all_variants(self._scenario.rule or (self._scenario.slow and not self._repeat))
        except NotApplicable as error:
            if any(outcome.trials for outcome in cell.variants.values()):
                failure = f"a fact that had held no longer does: {error}"
            else:
                skipped = VariantOutcome(verdict=Verdict.NOT_APPLICABLE, reason=str(error))
                cell.variants = {name: skipped.model_copy() for name in cell.variants}
        except Inconclusive as error:
            failure = str(error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() and pytest.skip() too
            where = self._scenario.where(error)
            failure = f"the scenario or the harness crashed at {where}: {type(error).__name__}: {error}"
            cell.evidence["traceback"] = traceback.format_exc()

        self._guests.look()
        self._conclude(self._failure.reason if self._failure else failure)
        cell.evidence["seconds"] = round(time.monotonic() - started, 2)
        if self._guests.machine or not self._record.console:
            self._record.keep_logs(self._guests)
        if inspect:
            inspect(cell, self._guests)
        if failure:
            self._guests.discard()
        return self._record
