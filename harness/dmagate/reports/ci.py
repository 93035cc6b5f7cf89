"""Reports for CI systems: JUnit XML, TAP and Markdown."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

from dmagate.bench.rows import Bench
from dmagate.gate.rules import Exit, Judgement, Status
from dmagate.reports import changes, groups
from dmagate.reports.choices import Choices
from dmagate.reports.wording import NOTABLE, describe, label, matrices, plain, remarks, summary, witnesses

MAX_DESCRIBED = 50
MAX_EVIDENCE = 500_000  # characters; GitHub drops a job summary of more than 1 MiB
SKIPPED = (Status.SKIPPED, Status.WAIVED)


@dataclass(frozen=True)
class Case:
    name: str
    status: Status
    why: str
    lines: list[str]
    witnesses: list[str]


def _overview(judgement: Judgement, run: Choices) -> list[str]:
    return [plain(line) for topic in (*changes.of(judgement), *run.steps()) for line in topic.lines]


def _cases(judgement: Judgement, run: Choices) -> list[Case]:
    """A CI system shows each case alone, so each is whole, and names the first of its cause."""
    like = {
        each.id: [plain(f"one of {1 + len(group.others)} cells {group.shared}; the first is {group.first.id}")]
        for group in groups.of(judgement.having(Status.FAILS))
        for each in group.others
    }
    cases = [
        Case(plain(f.id), f.status, plain(f.why), describe(f, run) + like.get(f.id, []), witnesses(f))
        for f in judgement.findings
    ]
    # A reader that only counts failures must not see green where the exit code is not.
    if judgement.exit is not Exit.PASSED and not judgement.having(Status.FAILS, Status.UNJUDGED):
        cases.append(Case("gate", Status.UNJUDGED, summary(judgement), remarks(judgement), []))
    return cases


def junit(judgement: Judgement, bench: Bench | None = None) -> str:
    run = Choices(judgement.results, bench)
    tags = {Status.FAILS: "failure", Status.UNJUDGED: "error"} | dict.fromkeys(SKIPPED, "skipped")
    cases, root = _cases(judgement, run), ElementTree.Element("testsuites")
    used = [tags.get(case.status) for case in cases]
    counts = {"failures": used.count("failure"), "errors": used.count("error"), "skipped": used.count("skipped")}
    attributes = {"name": "dmagate", "tests": str(len(cases))} | {name: str(count) for name, count in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for case, tag in zip(cases, used, strict=True):
        element = ElementTree.SubElement(suite, "testcase", classname="dmagate", name=case.name)
        inner = ElementTree.SubElement(element, tag or "system-out", {"message": case.why} if tag else {})
        inner.text = "\n".join([*case.lines, *case.witnesses])
    if overview := _overview(judgement, run):
        ElementTree.SubElement(suite, "system-out").text = "\n".join(overview)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def tap(judgement: Judgement, bench: Bench | None = None) -> str:
    run = Choices(judgement.results, bench)
    cases = _cases(judgement, run)
    lines = ["TAP version 13", f"1..{len(cases)}"]
    for number, case in enumerate(cases, 1):
        bad, name = case.status in (Status.FAILS, Status.UNJUDGED), case.name.replace("#", r"\#")
        if case.status is not Status.SKIPPED:
            lines += [f"# {line}" for line in case.lines]
        lines += [f"# {line}" for line in case.witnesses]
        lines.append(f"{'not ok' if bad else 'ok'} {number} {name}" + f" # SKIP {case.why}" * (case.status in SKIPPED))
    closing = *_overview(judgement, run), *remarks(judgement), summary(judgement)
    return "\n".join([*lines, *(f"# {line}" for line in closing), ""])


def _code(text: object) -> str:
    """A code span, in which nothing is markup and no address becomes a link."""
    text = plain(text).replace("|", "\N{BROKEN BAR}")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text or ' '}`"


def item(lines: list[str]) -> list[str]:
    return [f"- {_code(lines[0])}", *(f"  - {_code(line)}" for line in lines[1:])]


def _evidence(judgement: Judgement, run: Choices) -> list[str]:
    """Of the cells that need no attention, and the witnesses of all."""
    lines, size = [], 0
    for finding in judgement.having(*NOTABLE, Status.KNOWN, Status.UNCLAIMED, Status.HOLDS):
        told = [finding.id] if finding.status in NOTABLE else describe(finding, run)
        if len(told := told + witnesses(finding)) > 1:
            lines += item(told)
        if (size := size + sum(map(len, told))) > MAX_EVIDENCE:
            return [*lines, "- report.html has the rest"]
    return lines


def markdown(judgement: Judgement, bench: Bench | None = None) -> str:
    run = Choices(judgement.results, bench)
    lines = [f"## dmagate: Linux {_code(judgement.results.kernel.title)}", "", f"**{summary(judgement)}**", ""]
    lines += [f"- {_code(remark)}" for remark in remarks(judgement)]
    notable = groups.of(judgement.having(*NOTABLE))
    for group in notable[:MAX_DESCRIBED]:
        lines += item([*describe(group.first, run), *group.bridge])
        lines += [f"    {line}" for each in group.others for line in item(groups.briefly(each))]
    if rest := sum(1 + len(group.others) for group in notable[MAX_DESCRIBED:]):
        lines.append(f"- and {rest} more")
    for topic in (*changes.of(judgement), *run.steps()):
        lines += ["", f"### {_code(topic.title)}", "", *(f"- {_code(line)}" for line in topic.lines[1:])]
    for matrix in matrices(judgement):
        table = [["scenario", "weakness", *map(_code, matrix.protections)], ["---"] * (2 + len(matrix.protections))]
        table += [[*map(_code, names), *map(label, row)] for names, row in matrix.rows.items()]
        lines += ["", f"### {_code(matrix.title)}", "", *(f"| {' | '.join(row)} |" for row in table)]
    if evidence := _evidence(judgement, run):
        lines += ["", "<details><summary>Each cell's evidence and witnesses</summary>", "", *evidence, "", "</details>"]
    return "\n".join([*lines, ""])
