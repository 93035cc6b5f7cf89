"""What the reports say of the causes that the monitor found."""

import json
import shlex
from collections.abc import Iterator, Sequence

from dmagate.gate.cases import Case, Status
from dmagate.gate.rules import RunJudgement
from dmagate.reports.topic import Fact, Topic, count, some
from dmagate.results.model import CHECK, Breach

ORDER = (Status.FAILS, Status.WAIVED, Status.KNOWN, Status.UNCLAIMED)
ONLY_OF_RUN = ("-k", "--attacks", "--baseline", "--repeat")  # each has one value


def shortest_way(breach: Breach, command: str) -> Iterator[Fact]:
    """As a `check` of the kernel and machine that `command` names, which repeats one of its cells."""
    try:
        words = shlex.split(command)
    except ValueError:
        return
    if breach.check and words[1:2] == ["run"]:
        rest, kept = iter(words[2:]), []
        for word in rest:
            if word in ONLY_OF_RUN:
                next(rest, None)
            else:
                kept.append(word)
        yield Fact("shortest", shlex.join([words[0], CHECK, *kept, *breach.check]))


def told(cases: Sequence[Case], commands: dict[str, str]) -> Topic:
    """Cases with one id and one status. `commands` has the one that repeats each cell."""
    first, breaches = cases[0], [case.breach for case in cases if case.breach]
    breach, cells = breaches[0], [name for each in breaches for name in each.cells]
    facts = [Fact("what", breach.title), *([Fact("why", first.why)] if first.why != breach.title else [])]
    facts += [Fact("rule", breach.rule), Fact("at", breach.call), Fact("detail", breach.detail)]
    facts += [Fact("proof", breach.proof)] if breach.proof else []
    facts.append(Fact("seen", f"{count(sum(each.count for each in breaches), 'time')}, in {some(cells, 3)}", cells))
    toml = []
    if first.status is Status.FAILS:
        facts += [Fact("repeat", commands[name]) for name in cells[:1] if commands.get(name)]
        facts += shortest_way(breach, commands.get(cells[0], "") if cells else "")
        toml = ["[[waiver]]", f"cause = {json.dumps(breach.id)}", 'reason = "why you accept it"']
    return Topic(f"The cause {breach.id} {first.status}", facts, toml, breach.traces)


def commands_of(judgement: RunJudgement) -> dict[str, str]:
    return {cell.id: str(cell.evidence.get("command", "")) for cell in judgement.results.cells}


def alike(judgement: RunJudgement, *statuses: Status) -> list[list[Case]]:
    """By id and status."""
    found: dict[tuple[str, Status], list[Case]] = {}
    for case in judgement.having(*statuses):
        if case.breach:
            found.setdefault((case.breach.id, case.status), []).append(case)
    return list(found.values())


def of(judgement: RunJudgement) -> Iterator[Topic]:
    commands = commands_of(judgement)
    return (told(cases, commands) for cases in alike(judgement, *ORDER))
