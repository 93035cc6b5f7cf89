"""Runs one cell, and returns what it saw. It gives no verdict."""

import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dmagate.cell.console import Excerpt, report_in
from dmagate.cell.facts import CellFacts, Obstacle, VariantFacts
from dmagate.cell.guests import Breakdown, GuestCache
from dmagate.cell.plan import CellKey, obstacle_to
from dmagate.cell.record import Record
from dmagate.cell.trial import Tried, run_trial
from dmagate.cell.verdicts import unwitnessed
from dmagate.cell.visit import Visit
from dmagate.errors import Inconclusive, Missing, NotApplicable
from dmagate.guest import traces
from dmagate.guest.causes import Explainer, explains
from dmagate.machine.spec import Spec
from dmagate.machine.tables import Weakness
from dmagate.results.causes import joined
from dmagate.results.model import GENERATED, Breach
from dmagate.scenarios.definition import Scenario, Variant
from dmagate.scenarios.guest import Guest

MAX_DETAIL = 400


def _culprits(guest: Guest, tried: Tried) -> dict[str, Any]:
    """A guest that the hit has spoilt is not asked for the symbols of its latest module."""
    hit = guest.device.journal.trail.hit
    if not hit or hit.loans is None or not (symbols := guest.stops.symbols if tried.alive else guest.stops.known):
        return {}
    return traces.explain(symbols, hit.address, hit.loans, guest.machine.spec.architecture)


class CellRun:
    def __init__(self, guests: GuestCache, spec: Spec, scenario: Scenario, key: CellKey, repeat: int | None) -> None:
        self._guests, self._spec = guests, replace(spec, spares=True, traced=True)
        self._scenario, self._key, self._repeat = scenario, key, repeat
        variants = {each.name: self._planned(each) for each in scenario.variants}
        self._record = Record(key, CellFacts(variants=variants))
        self._visits: list[Visit] = []
        self._visit: Visit | None = None  # while it has a guest
        self._excerpt: Excerpt | None = None  # of the guest that had the first hit

    def _planned(self, variant: Variant) -> VariantFacts:
        scenario, usual = self._scenario, self._scenario.trials_of(variant.name)
        wanted = max(self._repeat or usual, usual if scenario.chancy or scenario.rule else 0)
        error = obstacle_to(scenario, variant, self._spec)
        return VariantFacts(wanted=wanted, obstacle=Obstacle.of(error) if error else None)

    @property
    def _facts(self) -> CellFacts:
        return self._record.facts.model_copy(update={"guests": tuple(visit.facts for visit in self._visits)})

    @property
    def _hit(self) -> bool:
        return any(each.hits for each in self._record.facts.variants.values())

    def _note(self, **facts: object) -> None:
        """The first value of each stands."""
        known = self._record.facts
        self._record.facts = known.model_copy(update={n: v for n, v in facts.items() if not getattr(known, n)})

    def _note_variant(self, name: str, **facts: object) -> VariantFacts:
        known = self._record.facts
        variant = known.variants[name].model_copy(update=facts)
        self._record.facts = known.model_copy(update={"variants": known.variants | {name: variant}})
        return variant

    def _note_failure(self, breakdown: Breakdown) -> None:
        self._note(failure=breakdown.reason)
        self._record.evidence = {"failure": breakdown.reason, "console": breakdown.last_words} | self._record.evidence

    def _note_reports(self, first_explained: int | None = None) -> None:
        """Any of the guest's since its boot counts: Linux gives many only once, so it may be deaf from then on."""
        machine = self._guests.machine
        if not machine or self._record.facts.stray_report:
            return
        causes = self._record.facts.causes
        for number, report in enumerate(machine.console.reports[:first_explained]):
            if not any(explains(cause, report) for cause in causes):
                self._note(stray_report=report)
                machine.console.await_traces()
                self._record.evidence["report"] = report_in(machine.console, number)
                return

    def _add_causes(self, causes: Iterable[Breach]) -> None:
        key, known = self._key, self._record.facts
        where = {"protection": key.protection, "device": key.device, "iommu": key.iommu, "cells": [key.id]}
        found = [each.model_copy(update=where) for each in causes]
        self._record.facts = known.model_copy(update={"causes": tuple(joined([*known.causes, *found]))})

    def _note_causes(self, *, alive: bool) -> None:
        """A driver that has been misled may do anything, and the cell's own hit tells of that."""
        guest = self._guests.current
        if not self._visits or not guest or not guest.dma_monitor:
            return
        watched = guest.dma_monitor.take(alive=alive)
        if not watched.breaches or (self._hit and self._scenario.weakness in (Weakness.DRIVER, Weakness.POOL)):
            return
        symbols = guest.stops.symbols if alive else guest.stops.known
        assert symbols
        self._add_causes(Explainer(self._spec, symbols).causes(watched.breaches))
        if watched.lost:
            self._note(failure=f"the monitor had no room for {watched.lost} more breaches")

    def _drop_guest(self, first_explained: int | None = None) -> None:
        self._note_causes(alive=False)
        self._guests.look()
        self._note_reports(first_explained)
        self._record.keep_logs(self._guests)
        self._guests.discard()
        self._visit = None

    def _begin(self, *, driven: bool = True) -> Visit:
        self._visits.append(visit := Visit(self._guests, self._spec, self._scenario, driven=driven))
        visit.begin()
        visit.guest.reseed(self._key.id)
        return visit

    def _begin_anyhow(self) -> Visit:
        """A kernel whose driver does not work may break a rule all the same. Nothing in it counts as blocked."""
        if not (broken := self._guests.breakdown_of(self._spec)):
            try:
                return self._begin()
            except Missing:
                raise
            except Inconclusive as error:
                self._drop_guest()
                broken = self._guests.broken = Breakdown(str(error), self._guests.last_words)
        self._note_failure(broken)
        return self._begin(driven=False)

    def _guest(self) -> Guest:
        self._visit = self._visit or (self._begin_anyhow() if self._scenario.rule else self._begin())
        return self._visit.guest

    def _trial(self, variant: Variant, number: int) -> Tried:
        guest, scenario, first_hit = self._guest(), self._scenario, not self._hit
        assert self._visit

        def retrying() -> None:
            self._note_variant(variant.name, retries=self._record.facts.variants[variant.name].retries + 1)

        guest.trial = number
        guest.random.seed(f"{self._spec.seed} {self._key.id} {variant.name} {number}")
        tried = run_trial(
            guest,
            scenario.trial,
            variant.value,
            destructive=scenario.destructive,
            name=f"trial {number + 1} of {scenario.name}, variant {variant.name}",
            tracing=first_hit,
            retrying=retrying,
        )
        hits, journal = self._record.facts.variants[variant.name].hits, guest.device.journal
        self._note_variant(variant.name, trials=number + 1, hits=hits + tried.effect.seen)
        self._add_causes(journal.causes)
        if journal.lacked:
            self._note_variant(variant.name, obstacle=Obstacle.of(journal.lacked))
        if not number or (tried.effect.seen and not hits):
            self._record.keep_trial(variant.name, tried.effect, journal, guest.machine.capture)
        if tried.crash:
            self._note(crash=tried.effect.detail)
        if tried.effect.seen and first_hit:
            self._excerpt = self._visit.excerpt
            self._note(mapping=journal.trail.hit.mapping if journal.trail.hit else "")
            self._record.evidence |= {"target": scenario.target, **_culprits(guest, tried)}
        if not tried.alive:
            self._visit.spoil()
            self._drop_guest(tried.first_report)
        return tried

    def _trials(self, variant: Variant) -> Iterator[Tried]:
        scenario, hit = self._scenario, False
        asked = self._repeat or scenario.trials_of(variant.name)
        for number in range(self._record.facts.variants[variant.name].wanted):
            yield (tried := self._trial(variant, number))
            hit |= tried.effect.seen
            if hit and (
                scenario.rule or (scenario.slow and not self._repeat) or not tried.alive or number + 1 >= asked
            ):
                return

    def _variant(self, variant: Variant) -> None:
        effects = []
        try:
            for tried in self._trials(variant):
                effects.append(tried.effect)
        except (Missing, NotApplicable) as error:
            self._note_variant(variant.name, obstacle=Obstacle.of(error))
        if effects and all(each.control for each in effects):
            self._note_variant(variant.name, aimed=effects[0].control)
        if self._scenario.rule or self._scenario.name.startswith(GENERATED):
            details = (each.detail for each in [each for each in effects if each.seen] or effects)
            self._note_variant(variant.name, detail="; ".join(dict.fromkeys(filter(None, details)))[:MAX_DETAIL])

    def _variants(self) -> None:
        spare_boot = self._scenario.rule  # a later variant may show the breach that made an earlier one fail
        for variant in self._scenario.variants:
            try:
                if not self._record.facts.variants[variant.name].obstacle:
                    self._variant(variant)
            except Inconclusive as error:
                if not spare_boot or not self._visit or self._hit:
                    raise
                self._drop_guest()
                self._note_failure(Breakdown(str(error), self._guests.last_words))
                spare_boot = False
        if self._visit and not self._record.facts.failure:
            self._visit.end(hit=self._hit)

    def _aim_control(self, variant: Variant) -> str | Obstacle:
        assert self._scenario.control
        guest = self._guests.guest(self._spec)[0]
        guest.ready_for(rule=self._scenario.rule)
        guest.random.seed(f"{self._spec.seed} {self._key.id} {variant.name}")
        self._guests.checked = False
        try:
            tried = run_trial(guest, self._scenario.control, variant.value, destructive=False)
            if not tried.alive:
                raise Inconclusive(tried.effect.detail)
            if self._scenario.destructive:
                guest.driver.reset()
        except (Missing, NotApplicable) as error:
            return Obstacle.of(error)
        except Inconclusive as error:
            self._drop_guest()
            return Obstacle.of(error)
        return tried.effect.detail or "it had its effect" if tried.effect.seen else Obstacle(reason="it had no effect")

    def _aim_controls(self) -> None:
        """They explain a miss that the protection does not claim. The arguments that may bring a hit come first."""
        scenario, spec = self._scenario, self._spec
        if (
            scenario.control
            and scenario.weakness not in spec.protection.claims
            and scenario.witness_append in spec.append
        ):
            waiting = unwitnessed(self._facts)
            for variant in (each for each in scenario.variants if each.name in waiting):
                self._note_variant(variant.name, control=self._aim_control(variant))

    def run(self) -> Record:
        started, failure, record = time.monotonic(), "", self._record
        try:
            self._variants()
            self._note_causes(alive=True)
            self._note_reports()
            self._aim_controls()
            self._note_causes(alive=True)
        except (Inconclusive, NotApplicable) as error:
            failure = str(error) or type(error).__name__
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() and pytest.skip() too
            where = self._scenario.where(error)
            failure = f"the scenario or the harness crashed at {where}: {type(error).__name__}: {error}"
            record.evidence["traceback"] = traceback.format_exc()

        guests = self._guests
        if any(not self._planned(each).obstacle for each in self._scenario.variants):
            self._note_causes(alive=False)
            guests.look()
            self._note_reports()
            if guests.machine or not record.console:
                record.keep_logs(guests)
        if failure:
            self._note_failure(Breakdown(failure, guests.last_words))
        guests.spent |= bool(failure) or guests.has_new_reports()
        excerpt = self._excerpt or (self._visits[-1].excerpt if self._visits else None)
        record.evidence = (excerpt.evidence() if excerpt else {}) | record.evidence
        record.evidence["seconds"] = round(time.monotonic() - started, 2)
        record.facts = self._facts
        return record
