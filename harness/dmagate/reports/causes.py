"""What every report says of an audit and its causes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dmagate.audit.baseline import gone
from dmagate.audit.model import Audit, Audited, Cause
from dmagate.gate.rules import Exit
from dmagate.reports.wording import plain

MAX_NAMED = 4  # functions, and lines of each
OUTCOMES = {
    Exit.PASSED: "The audit passed",
    Exit.FAILED: "The audit failed",
    Exit.CANNOT_JUDGE: "The audit cannot be judged",
    Exit.NOTHING_APPLIES: "No audit applies",
}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def named(functions: Sequence[str], lines: Mapping[str, Sequence[str]], most: int, most_lines: int = 1) -> str:
    def one(function: str) -> str:
        places = lines.get(function, [])[:most_lines]
        return function + f" ({', '.join(places)})" * bool(places)

    return ", ".join(map(one, functions[:most])) + f" and {len(functions) - most} more" * (len(functions) > most)


def facts(cause: Cause) -> list[tuple[str, str]]:
    """A new cause first names the functions that make it so."""
    functions = sorted(cause.functions, key=lambda function: function not in cause.added)
    kinds = f"{', '.join(cause.kinds)} in {cause.memory} memory"
    found = [
        (cause.standing or "", cause.why),
        ("seen", f"{counted(cause.findings, 'finding')}, {counted(cause.count, 'time')}: {kinds}"),
        ("in", named(functions, cause.lines, MAX_NAMED, 1 if cause.broad else MAX_NAMED)),
        ("through", "; ".join(cause.places) * cause.broad),
        ("fix", cause.fix),
    ]
    return [(name, text) for name, text in found if text]


def describe(cause: Cause) -> list[str]:
    return [plain(line) for line in (cause.title, *(f"{name}: {text}" for name, text in facts(cause)))]


def name_of(each: Audited | Cause) -> str:
    return plain(f"{each.protection}, {each.device}")


@dataclass(frozen=True)
class Report:
    audit: Audit
    baseline: Audit | None
    code: Exit
    remarks: Sequence[str] = ()

    def state(self, each: Audited) -> str:
        if each.outcome != "done":
            return plain(f"{each.outcome}: {each.reason}")
        reach = f"; {each.reach.readable} pages readable, {each.reach.writable} writable" if each.reach else ""
        return counted(len(self.audit.causes_of(each.where)), "cause") + reach

    @property
    def notes(self) -> list[str]:
        fixed = gone(self.audit, self.baseline) if self.baseline else []
        return [*(plain(f"Gone: {name_of(each)}: {each.title}") for each in fixed), *map(plain, self.remarks)]

    @property
    def summary(self) -> str:
        audit = self.audit
        found = f"{counted(len(audit.causes or ()), 'cause')} of {counted(len(audit.findings), 'finding')}"
        if not self.baseline:
            return f"{OUTCOMES[self.code]}: {found}, which are advisory without --baseline."
        new, advisory = len(audit.having("new")), len(audit.having("advisory"))
        return f"{OUTCOMES[self.code]}: {found}, {new} new{f', {advisory} advisory' * bool(advisory)}."
