"""An audit's cases: each cause, the new ones first, and then each guest."""

from collections.abc import Iterator, Mapping, Sequence

from dmagate.audit.baseline import gone
from dmagate.audit.model import Audit, Cause
from dmagate.gate.cases import Case, Judgement, Remark, Status

STATUSES = {"new": Status.FAILS, "advisory": Status.ADVISORY, "known": Status.KNOWN, None: Status.UNCLAIMED}


def _case(cause: Cause, status: Status) -> Case:
    return Case(".".join((*cause.where, cause.id)), status, f"{cause.name}: {cause.title}", cause=cause)


def _cases(audit: Audit, baseline: Audit | None) -> Iterator[Case]:
    for cause in sorted(audit.causes, key=lambda each: each.standing != "new"):
        yield _case(cause, STATUSES[cause.standing])
    yield from (_case(cause, Status.IMPROVED) for cause in (gone(audit, baseline) if baseline else ()))
    for each in audit.audited:
        status = Status.HOLDS if each.outcome == "done" else Status.UNJUDGED
        if each.outcome == "n/a" and not (baseline and each.where in baseline.done):
            status = Status.SKIPPED
        yield Case(".".join(each.where), status, f"{each.name}: {audit.state(each)}")


def _remarks(audit: Audit, baseline: Audit | None, named: Mapping[str, Sequence[str]]) -> Iterator[Remark]:
    for kind, names in named.items():
        for name in names:
            if all(each.outcome == "n/a" for each in audit.audited if getattr(each, kind) == name):
                yield Remark(f"every audit of the {kind} {name} is n/a", is_problem=True)
    if baseline:
        before = baseline.done | {each.where for each in baseline.findings} - baseline.failed
        yield Remark(f"compared {len(before & audit.done)} of the baseline's {len(before)} audits")
        if not baseline.grouped:
            yield Remark("the baseline has no causes, so only its functions were compared. Make a new one.")
        if not before & audit.done:
            yield Remark("the baseline shares no audit with this one", is_problem=True)


def judge(audit: Audit, baseline: Audit | None, named: Mapping[str, Sequence[str]]) -> Judgement[Audit]:
    """The causes have their standing against the baseline. `named` has what the user asked for by name."""
    remarks = tuple(_remarks(audit, baseline, named)) if audit.done else ()
    return Judgement(audit, tuple(_cases(audit, baseline)), remarks, bool(audit.done), bool(baseline))
