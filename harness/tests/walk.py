"""Holds what is said of each cell against its verdict, its data and its row. Usage: python walk.py RESULTS"""

import html as markup
import re
import sys
from pathlib import Path

from dmagate.gate.rules import judge
from dmagate.reports import html, story, wording
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence
from dmagate.results import store
from dmagate.results.model import CHECK, FALSE_VALUES, JUDGED, RULE_CHECKS

CANARY = re.compile(r"canary:[0-9a-f]{9}")
PORT_SCENARIOS = ("firewall.forward", "firewall.neighbour", "firewall.race", "firewall.rewrite")
PAGE = 1 << 16  # the largest


def _within(action, address, slack=0):
    return -slack <= int(address, 16) - int(action.address, 16) < action.length


def _exposed(cell, shown, said):
    if cell.scenario == FALSE_VALUES:
        yield "names a cause", any(name in said["causes"] for name in cell.causes if name.startswith("false-value:"))
        return
    culprits = [each for each in shown.actions if shown.culprit and each.number == shown.culprit]
    yield "names the access that had the effect", len(culprits) == 1
    for action in culprits:
        yield "that access landed, and is the fault", action.landed and not action.role
        yield "tells of that access", f"{action.kind} of {action.length} byte" in said.get("access", "")
        yield "at its address", action.address in said.get("access", "")
        yield "with the mapping in its reason", re.findall(r"mapping: ([^)]*)", cell.reason) in ([], [action.mapping])
        if lent := re.search(r"0x\w+", said.get("loan", "")):
            yield "the loan is the one at that access", _within(action, lent[0])
        if cell.scenario in PORT_SCENARIOS:
            yield "names the port", "destination port, 7000 to 7001" in said.get("hit", "")
        elif action.kind == "write":
            yield "shows what it wrote", said.get("wrote", "").startswith(action.content(cell.weakness) or "?")
        else:
            yield "shows what it read, which is not zeroes", any(action.data) and "read" in said
        if cell.scenario.startswith(RULE_CHECKS):
            done, address, how = re.findall(r"device (read|changed) .*? at (0x\w+)( \(unmapped)?", said["detail"])[-1]
            same = (done == "read") == (action.kind == "read") and bool(how) == (action.mapping == "cached")
            yield "the breach is that access", same and _within(action, address, PAGE)
        elif action.kind == "read" and shown.sought == ["a kernel address"]:
            yield "the bytes are the address", said["detail"] == hex(int.from_bytes(action.data, "little"))
        elif action.kind == "read":
            got = CANARY.findall(said.get("read", ""))
            yield "the bytes are this trial's canary", bool(got) and got[0] in str(shown.sought)


def _blocked(cell, shown, said):
    text, faults = " ".join(said.values()), shown.faults
    yield "claims no hit", not {"hit", "access", "read", "wrote"} & said.keys() and not shown.culprit
    yield "says what was tried, and why to no effect", "tried" in said and bool({"no harm", "stopped by"} & said.keys())
    if cell.scenario.startswith(RULE_CHECKS):
        yield "tells its aim control from a fault", all(each.role for each in shown.actions if each.length > 8)
        return
    yield "is stopped if an access was refused", ("stopped by" in said) == any(not each.accepted for each in faults)
    yield "explains an accepted access", ("no harm" in said) == any(each.accepted for each in faults)
    if reads := [each for each in faults if each.kind == "read" and each.accepted]:
        got = {name for each in reads for name in CANARY.findall(each.data.decode("latin-1"))}
        yield "says what it sought", bool(shown.sought) and shown.sought[0] in text
        yield "did not read what it sought", not any(name in str(shown.sought) for name in got)
        yield "says whose canary it read", not got or (any(name in text for name in got) and "canary, from" in text)
        yield "got only zeroes if it says so", "only zeroes" not in text or not any(any(each.data) for each in reads)
    if cell.scenario == "firewall.race":
        yield "names the port", "destination port, 7000 to 7001" in said.get("aimed at", "")


def _row(cell, said, row):
    having = {verdict: [each.protection for each in row if each.verdict == verdict] for verdict in JUDGED}
    if cell.verdict == "blocked":
        listed = said.get("exposed under", "").partition(";")[0].split(", ")
        exposed = having["exposed"]
        yield "agrees with its row", sorted(listed) == sorted(exposed) if exposed else "is exposed" not in str(said)
    elif remedies := [name for name in having["blocked"] if name != "off"]:
        yield "is blocked by one that blocks it", said.get("blocked by", "").partition(",")[0] in remedies
    else:
        yield "is blocked by none", "blocked by" not in said


def _panels(page):
    for name, panel in re.findall(r'(?s)<dialog class="cell" id="([^"]+)"(.*?)</dialog>', page):
        yield name, markup.unescape(re.sub("<[^>]*>", "", panel))


def faults(results):
    """For results whose variants all ran: each thing that ought to hold of a cell, and does not."""
    judgement, run, found = judge(results), Choices(results), []
    panels = dict(_panels(html.page(judgement)))
    for case in judgement.cases:
        if not (cell := case.cell) or cell.verdict not in JUDGED or cell.scenario == CHECK:
            continue
        shown, said, printed = Evidence.of(cell), {}, "\n".join(wording.describe(case, run))
        facts = story.diagnosis(case, shown, run)
        for fact in facts:
            said[fact.name] = f"{said.get(fact.name, '')} {fact.text}".strip()
        row = [each for each in results.cells if (each.scenario, each.device) == (cell.scenario, cell.device)]
        about, panel = results.scenarios.get(cell.scenario), panels[cell.id]
        numbers = [each.number for each in shown.actions]
        checks = [
            ("shows a variant that has its verdict", cell.variants[shown.variant].verdict == cell.verdict),
            ("says the same in every output", all(each.text in printed and each.text in panel for each in facts)),
            ("says what the scenario does", bool(about and about.summary) and about.summary in panel),
            ("drops no access in silence", numbers == list(range(1, len(numbers) + 1)) or "more, not kept" in panel),
            *(_exposed if cell.verdict == "exposed" else _blocked)(cell, shown, said),
            *_row(cell, said, row),
        ]
        found += [f"{cell.id}: not so: {what}" for what, holds in checks if not holds]
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(store.load(Path(sys.argv[1])))) or 0)
