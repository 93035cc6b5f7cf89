"""The writers for CI systems: JUnit XML and Markdown. A run, an audit and a bench each give them a `Report`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from dmagate.gate.cases import BAD, Case, Exit, Judgement, Status
from dmagate.reports.wording import plain, remarks

TAGS = {Status.FAILS: "failure", Status.UNJUDGED: "error"}
TAGS |= dict.fromkeys((Status.SKIPPED, Status.WAIVED, Status.ADVISORY), "skipped")
MAX_SPAN = 2000  # characters; GitHub drops a job summary of more than 1 MiB


@dataclass(frozen=True)
class Report:
    judgement: Judgement[Any]
    command: str  # none for a run
    summary: str
    body: Sequence[str]  # Markdown
    stories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # plain, by case, if it has more than a `why`
    overview: Sequence[str] = ()

    def cases(self) -> Iterator[tuple[Case, Sequence[str]]]:
        """A CI system shows each case alone, so each is whole."""
        yield from ((case, self.stories.get(case.id) or [plain(case.why)]) for case in self.judgement.cases)
        # A reader that only counts failures must not see green where the exit code is not.
        if self.judgement.exit is not Exit.PASSED and not self.judgement.having(*BAD):
            yield Case(self.command or "gate", Status.UNJUDGED, self.summary), remarks(self.judgement)

    @property
    def closing(self) -> list[str]:
        return [*map(plain, self.overview), *remarks(self.judgement), self.summary]

    @property
    def name(self) -> str:
        return f"dmagate {self.command}".strip()


def junit(report: Report) -> str:
    cases, root = list(report.cases()), ElementTree.Element("testsuites")
    tags = [TAGS.get(case.status) for case, _ in cases]
    counts = {"failures": tags.count("failure"), "errors": tags.count("error"), "skipped": tags.count("skipped")}
    attributes = {"name": report.name, "tests": str(len(cases))} | {name: str(n) for name, n in counts.items()}
    suite, classname = ElementTree.SubElement(root, "testsuite", attributes), report.name.replace(" ", ".")
    for (case, lines), tag in zip(cases, tags, strict=True):
        element = ElementTree.SubElement(suite, "testcase", classname=classname, name=plain(case.id))
        inner = ElementTree.SubElement(element, tag or "system-out", {"message": plain(case.why)} if tag else {})
        inner.text = "\n".join(lines)
    ElementTree.SubElement(suite, "system-out").text = "\n".join(report.closing)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def code(text: object) -> str:
    """A code span, in which nothing is markup and no address becomes a link."""
    text = plain(text).replace("|", "\N{BROKEN BAR}")
    text = text if len(text) <= MAX_SPAN else f"{text[:MAX_SPAN]}..."
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text or ' '}`"


def item(lines: Sequence[str]) -> list[str]:
    return [f"- {code(lines[0])}", *(f"  - {code(line)}" for line in lines[1:])]


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


def markdown(report: Report) -> str:
    kernel = report.judgement.results.kernel
    lines = [f"## {report.name}" + (f": Linux {code(kernel.title)}" if kernel else ""), "", f"**{report.summary}**", ""]
    lines += [f"- {code(remark)}" for remark in remarks(report.judgement, briefly=True)]
    return "\n".join([*lines, *report.body, ""])
