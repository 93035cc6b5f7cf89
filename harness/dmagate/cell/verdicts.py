"""Judges the facts of a cell. A variant is inconclusive unless they show it to be something else."""

from collections.abc import Mapping
from dataclasses import asdict

from dmagate.cell.facts import CellFacts, CommandFacts, Ending, Obstacle, VariantFacts, Witness, WitnessResult
from dmagate.cell.plan import CellKey
from dmagate.machine.tables import OFF
from dmagate.results.model import Cell, VariantOutcome, Verdict
from dmagate.scenarios.definition import Scenario

WitnessByVariant = Mapping[str, Witness | str]  # by variant: its witness, or why it has none


def blank(scenario: Scenario, key: CellKey, verdict: Verdict, reason: str) -> Cell:
    guards = list(scenario.guards)
    return Cell(id=key.id, **asdict(key), weakness=scenario.weakness, guards=guards, verdict=verdict, reason=reason)


def _doubt_of_command(command: CommandFacts) -> str:
    if None in command.statuses:
        return f"the command did not end within {command.limit:g} s; a larger --timeout gives it longer"
    if status := next(filter(None, command.statuses), 0):
        return f"the command failed with status {status}"
    if len(command.statuses) < max(command.wanted, 1):
        return "the command did not run"
    if not command.accesses and not command.loans:
        return "the device did no DMA and was lent no memory while the command ran"
    return "" if command.unbound else "the monitor did not see the driver go, so a leak would not show"


def doubt_of(facts: CellFacts) -> str:
    """Why no miss in this cell can be believed, or nothing."""
    if facts.failure:
        return facts.failure
    if facts.stray_report:
        return f"the kernel reported a bug that no trial accounts for: {facts.stray_report}"
    if not facts.readback:
        return "no guest was booted"
    if facts.readback.problem:
        return facts.readback.problem
    if facts.command:
        return _doubt_of_command(facts.command)
    if not all(guest.checked and guest.ending is not Ending.UNCHECKED for guest in facts.guests):
        return "the controls were not run"
    return ""


def _missed_cleanly(variant: VariantFacts) -> bool:
    return not variant.hits and not variant.obstacle and variant.trials >= max(variant.wanted, 1)


def unwitnessed(facts: CellFacts) -> list[str]:
    """The variants that only a witness keeps from being blocked."""
    waiting = (name for name, variant in facts.variants.items() if _missed_cleanly(variant) and not variant.aimed)
    return [] if doubt_of(facts) else list(waiting)


def answers(facts: CellFacts, protection: str) -> dict[str, WitnessResult]:
    """What a cell shows as a witness. Only with no IOMMU in the way does a lack of effect show a lack of target."""
    if not facts.readback or facts.readback.problem:
        return {}
    found = {}
    for name, variant in facts.variants.items():
        if variant.hits:
            found[name] = WitnessResult(missed=variant.hits < variant.trials)
        elif isinstance(variant.control, str):
            found[name] = WitnessResult(control=variant.control)
        elif variant.control and variant.control.cannot_exist and protection == OFF:
            found[name] = WitnessResult(no_target=variant.control.reason)
    return found


def _judge_variant(variant: VariantFacts, doubt: str, witness: Witness | str, usual_trials: int) -> VariantOutcome:
    def outcome(verdict: Verdict, reason: str, **more: object) -> VariantOutcome:
        counts = variant.model_dump(include={"trials", "hits", "retries"})
        return VariantOutcome.model_validate({"verdict": verdict, "reason": reason, **counts, **more})

    match variant:
        case VariantFacts(hits=hits) if hits:
            return outcome(Verdict.EXPOSED, variant.detail)
        case VariantFacts(trials=0, obstacle=Obstacle(cannot_exist=True, reason=reason)):
            return outcome(Verdict.NOT_APPLICABLE, reason)
        case VariantFacts(obstacle=Obstacle(lacks=piece, reason=reason)) if piece and not (variant.trials and doubt):
            return outcome(Verdict.INCONCLUSIVE, reason, lacks=piece)
    if doubt or not _missed_cleanly(variant):
        unfinished = variant.obstacle.reason if variant.obstacle else "its trials did not all run"
        return outcome(Verdict.INCONCLUSIVE, doubt or unfinished)
    if variant.aimed:
        shown = f"aim control in each trial: {variant.aimed}"
    elif isinstance(witness, str):
        return outcome(Verdict.INCONCLUSIVE, f"no witness: {witness}")
    elif witness.answer.no_target:
        return outcome(Verdict.NOT_APPLICABLE, witness.answer.no_target, no_target=True)
    elif witness.answer.missed and variant.trials < usual_trials:
        few = f"it hits only in some trials, so {variant.trials} are too few; it needs {usual_trials}"
        return outcome(Verdict.INCONCLUSIVE, few)
    else:
        control, under = witness.answer.control, witness.protection
        shown = f"aim control under {under}: {control}" if control else f"hit under {under}"
        shown += f", booted with {witness.append}" if witness.append else ""
    return outcome(Verdict.BLOCKED, variant.detail, witnessed=True, witness=shown)


def _judge_cell(cell: Cell, facts: CellFacts, scenario: Scenario) -> tuple[Verdict, str]:
    outcomes = cell.variants.values()
    if cell.hits:
        how = f"; mapping: {facts.mapping}" if facts.mapping and not scenario.rule else ""
        reason = f"{facts.crash or scenario.effect} ({cell.hits} of {cell.trials} trials{how})"
        problem = facts.readback.problem if facts.readback else ""
        return Verdict.EXPOSED, f"{reason}; {problem}" if problem else reason
    # What went wrong says more than what was lacking.
    doubtful = sorted((each for each in outcomes if each.verdict is Verdict.INCONCLUSIVE), key=lambda e: bool(e.lacks))
    if doubtful:
        return Verdict.INCONCLUSIVE, doubtful[0].reason
    if any(each.verdict is Verdict.BLOCKED for each in outcomes):
        return Verdict.BLOCKED, f"no effect in {cell.trials} trials"
    if outcomes and not facts.failure and not facts.stray_report:
        return Verdict.NOT_APPLICABLE, "; ".join(dict.fromkeys(each.reason for each in outcomes))
    return Verdict.INCONCLUSIVE, doubt_of(facts)


def _judge_check(facts: CellFacts, command: CommandFacts, doubt: str) -> dict[str, VariantOutcome]:
    """The first is the cell's too. A second keeps an exposure that the gate accepts from hiding a doubt."""
    [(name, variant)] = facts.variants.items()
    runs, did = len(command.statuses), f"{command.accesses} accesses by the device and {command.loans} loans"
    did += f", with {command.failed_maps} more that were made to fail" if command.failed_maps else ""
    if facts.causes:
        reason = f"the monitor found {len(facts.causes)} {'cause' if len(facts.causes) == 1 else 'causes'}"
    elif variant.obstacle and not facts.failure and not facts.stray_report:
        return {name: _judge_variant(variant, doubt, "", 1)}
    elif doubt:
        return {name: VariantOutcome(verdict=Verdict.INCONCLUSIVE, reason=doubt, trials=runs)}
    elif command.unconfined:
        reason = f"no IOMMU confines the device, so it reaches all memory; the monitor found no cause in {did}"
    else:
        shown = {"witnessed": True, "witness": f"the command led to {did}, and the driver was then unbound"}
        blocked = {"verdict": Verdict.BLOCKED, "reason": "the monitor found no cause", "trials": runs}
        return {name: VariantOutcome.model_validate(blocked | shown)}
    reason += f", and {doubt}" if doubt else ""
    exposed = {name: VariantOutcome(verdict=Verdict.EXPOSED, reason=reason, trials=max(runs, 1), hits=1)}
    return exposed | ({"command": VariantOutcome(verdict=Verdict.INCONCLUSIVE, reason=doubt)} if doubt else {})


def judge(facts: CellFacts, scenario: Scenario, key: CellKey, witnesses: WitnessByVariant) -> Cell:
    cell, doubt = blank(scenario, key, Verdict.INCONCLUSIVE, ""), doubt_of(facts)
    if facts.command:
        cell.variants = _judge_check(facts, facts.command, doubt)
    else:
        for name, variant in facts.variants.items():
            witness = witnesses.get(name, "none was run")
            cell.variants[name] = _judge_variant(variant, doubt, witness, scenario.trials_of(name))
    for outcome in cell.variants.values():
        cell.trials += outcome.trials
        cell.hits += outcome.hits
        cell.retries += outcome.retries
    if facts.command:
        first, *_ = cell.variants.values()
        cell.verdict, cell.reason = first.verdict, first.reason
    else:
        cell.verdict, cell.reason = _judge_cell(cell, facts, scenario)
    cell.shared_from = facts.shared_from
    cell.stray_report, cell.causes = facts.stray_report, [each.id for each in facts.causes]
    if readback := facts.readback:
        cell.mode, cell.in_force = readback.mode, not readback.problem
    return cell
