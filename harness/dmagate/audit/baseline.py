"""Compares an audit's causes with those of an earlier one."""

from collections.abc import Sequence
from typing import NamedTuple

from dmagate.audit.blame import PROBE
from dmagate.audit.model import Audit, Cause, Finding, Places, Standing


class Comparison(NamedTuple):
    standing: Standing
    why: str = ""
    added: Sequence[str] = ()


KNOWN = Comparison("known")
ABSENT = Comparison("new", "the baseline does not have it")


def _against_causes(cause: Cause, causes: Sequence[Cause], possible: Places | None) -> Comparison:
    same = next((each for each in causes if each.id == cause.id), None)
    if not same and possible is None:
        return ABSENT
    before = (possible or {}) | (same.places if same else {})
    if grown := [place for place, count in cause.places.items() if count > before.get(place, 0)]:
        told = (
            f"{place} at {cause.places[place]} instructions, where the baseline has {before[place]}"
            if place in before
            else f"{place}, which the baseline does not have"
            for place in grown
        )
        added = [function for function in cause.functions if any(each.endswith(f" in {function}") for each in grown)]
        return Comparison("new", f"it now has {'; '.join(told)}", added)
    return KNOWN if same else Comparison("known", "the baseline saw what allows it, and by chance no finding")


def _against_findings(cause: Cause, own: Sequence[Finding], before: Sequence[Finding]) -> Comparison:
    """The baseline was written before there were causes, and under a wider rule for polling."""
    keys = {each.key for each in before}
    unknown = [each for each in own if each.key not in keys]
    if cause.broad or cause.id == PROBE.id:
        if len(unknown) < len(own):
            return KNOWN
        if any(each.memory == "streaming" for each in before):
            return Comparison("advisory", "it comes and goes, and a baseline without causes cannot tell if it is new")
        return ABSENT
    if unpolled := [each for each in unknown if not each.polled]:
        added = list(dict.fromkeys(each.functions[0] for each in unpolled))
        return Comparison("new", f"the baseline has no {unpolled[0].kind} in {added[0]}", added)
    if unknown:
        return Comparison("advisory", "the baseline's rule for polling hid it")
    # A driver may be at fault for the first of two reads, and the finding bears the name of the second.
    named = {name for each in before if each.memory == cause.memory for name in each.functions}
    return KNOWN if named.issuperset(cause.functions) else ABSENT


def compare(audit: Audit, baseline: Audit) -> None:
    """Give each cause its standing. An audit that failed, say as its protection was not in force, excuses nothing."""
    possible = {each.where: each.possible for each in baseline.audited}
    for cause in audit.causes:
        if cause.where in baseline.failed:
            found = ABSENT
        elif not baseline.grouped:
            before = [each for each in baseline.findings if each.where == cause.where]
            found = _against_findings(cause, audit.findings_of(cause), before)
        else:
            allowed = possible.get(cause.where, {}).get(cause.id)
            found = _against_causes(cause, baseline.causes_of(cause.where), allowed)
        cause.standing, cause.why, cause.added = found.standing, found.why, list(found.added)


def gone(audit: Audit, baseline: Audit) -> list[Cause]:
    """The baseline's causes that a finished audit did not find, and could not have by chance."""
    done = {each.where: each.possible for each in audit.audited if each.where in audit.done - baseline.failed}
    found = {(each.where, each.id) for each in audit.causes}
    return [
        each
        for each in baseline.causes
        if each.where in done and (each.where, each.id) not in found and each.id not in done[each.where]
    ]
