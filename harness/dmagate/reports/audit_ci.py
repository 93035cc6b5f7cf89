"""An audit for CI systems: JUnit XML, TAP and Markdown. Each cause is a case, and the new ones come first."""

from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from dmagate.audit.model import Cause
from dmagate.gate.rules import Exit
from dmagate.reports.causes import Report, describe, name_of
from dmagate.reports.ci import item
from dmagate.reports.wording import plain

Tag = Literal["failure", "error", "skipped", ""]  # JUnit's; none for a pass
BAD: tuple[Tag, ...] = ("failure", "error")
TAGS: dict[str | None, Tag] = {"new": "failure", "advisory": "skipped"}


@dataclass(frozen=True)
class Case:
    name: str
    tag: Tag
    lines: list[str]


def _of_cause(cause: Cause) -> Case:
    title, *rest = describe(cause)
    name = plain(f"{cause.protection}.{cause.device}.{cause.id}")
    return Case(name, TAGS.get(cause.standing, ""), [f"{name_of(cause)}: {title}", *rest])


def _cases(report: Report) -> list[Case]:
    audit = report.audit
    cases = sorted(map(_of_cause, audit.causes or ()), key=lambda case: case.tag != "failure")
    unjudged = audit.unjudged(report.baseline)
    for each in audit.audited:
        tag: Tag = "error" if each in unjudged else "skipped" if each.outcome == "n/a" else ""
        cases.append(Case(plain(".".join(each.where)), tag, [f"{name_of(each)}: {report.state(each)}"]))
    # A reader that only counts failures must not see green where the exit code is not.
    if report.code is not Exit.PASSED and not any(case.tag in BAD for case in cases):
        cases.append(Case("audit", "error", [report.summary, *report.notes]))
    return cases


def junit(report: Report) -> str:
    cases, root = _cases(report), ElementTree.Element("testsuites")
    tags = [case.tag for case in cases]
    counts = {"failures": tags.count("failure"), "errors": tags.count("error"), "skipped": tags.count("skipped")}
    attributes = {"name": "dmagate audit", "tests": str(len(cases))} | {name: str(n) for name, n in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname="dmagate.audit", name=case.name)
        message = {"message": case.lines[0]} if case.tag else {}
        ElementTree.SubElement(element, case.tag or "system-out", message).text = "\n".join(case.lines)
    ElementTree.SubElement(suite, "system-out").text = "\n".join([*report.notes, report.summary])
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def tap(report: Report) -> str:
    cases = _cases(report)
    lines = ["TAP version 13", f"1..{len(cases)}"]
    for number, case in enumerate(cases, 1):
        name, skip = case.name.replace("#", r"\#"), f" # SKIP {case.lines[0]}" * (case.tag == "skipped")
        lines += [
            *(f"# {line}" for line in case.lines),
            f"{'not ok' if case.tag in BAD else 'ok'} {number} {name}{skip}",
        ]
    return "\n".join([*lines, *(f"# {line}" for line in (*report.notes, report.summary)), ""])


def markdown(report: Report) -> str:
    audit = report.audit
    lines = ["## dmagate audit", "", f"**{report.summary}**", ""]
    facts = [f"Linux {audit.kernel.release}"] if audit.kernel else []
    facts += [f"{name_of(each)}: {report.state(each)}" for each in audit.audited]
    lines += [line for fact in (*facts, *report.notes) for line in item([fact])]
    others = [cause for cause in audit.causes or () if cause.standing != "new"]
    for title, causes in (("New causes", audit.having("new")), ("Causes", others)):
        if causes:
            lines += ["", f"### {title}", "", *(line for cause in causes for line in item(_of_cause(cause).lines))]
    return "\n".join([*lines, ""])
