"""One self-contained page: the matrix with each cell's evidence, the costs and the audit.

A bench or an audit may come after the run. So all that they decide lies behind SECTIONS or in a slot, and is written
anew without judging again.
"""

import json
import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from html import unescape
from pathlib import Path
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

from dmagate.audit.model import Audit, Finding
from dmagate.bench.rows import Bench
from dmagate.gate.rules import RunJudgement
from dmagate.reports import breaches, causes, changes, choices, costs, coverage, groups, packet, pieces, story, wording
from dmagate.reports.evidence import Evidence
from dmagate.reports.prices import Prices
from dmagate.reports.topic import count

if TYPE_CHECKING:
    from jinja2 import Environment

HERE = Path(__file__).parent
SECTIONS = "\n<!-- costs and audit -->\n"
COST = re.compile(r'(<dd data-cost="([^"]*)">)[^<]*')
LINKS = re.compile(r'(<span id="more-links">).*?(?=</span>)')


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, FileSystemLoader  # slow to load, and not needed before a guest boots

    environment = Environment(
        loader=FileSystemLoader(HERE),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else wording.plain(value),
    )
    for name, file in (("style", "page.css"), ("script", "page.js")):
        text = (HERE / file).read_text()
        digest = b64encode(sha256(text.encode()).digest()).decode()
        environment.globals |= {name: Markup(text), f"{name}_digest": digest}
    environment.globals |= {"causes": causes, "changes": changes, "choices": choices, "costs": costs, "groups": groups}
    environment.globals |= {"packet": packet, "story": story, "wording": wording, "Evidence": Evidence}
    environment.globals |= {"breaches": breaches, "coverage": coverage, "pieces": pieces, "count": count}
    environment.filters["json"] = json.dumps
    return environment


def load_templates() -> None:
    """Compiling them takes longer than writing a small page, so a run does it while it waits for its first guest."""
    for file in HERE.glob("*.html.j2"):
        _environment().get_template(file.name)


def _render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html.j2").render(**values)


def _by_function(audit: Audit) -> dict[str, list[Finding]]:
    """The function with the most findings first."""
    found: dict[str, list[Finding]] = {}
    for finding in audit.findings:
        found.setdefault(finding.functions[0], []).append(finding)
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), item[0])))


def page(judgement: RunJudgement, bench: Bench | None = None) -> str:
    start = _render("report", judgement=judgement, run=choices.Choices(judgement.results))
    return with_sections(start, bench, None, None)


def with_sections(earlier: str | None, bench: Bench | None, picture: str | None, audit: Audit | None) -> str:
    """Replace the sections that follow the gate's part of a page, or make a page of them alone."""
    prices = Prices(bench) if bench else None

    @cache
    def cost(question: str) -> str:
        try:
            old, new, device, image = map(str, json.loads(unescape(question)))
        except (ValueError, TypeError):  # the page has been edited
            return ""
        return escape(wording.plain(prices.of(old, new, device, image) if prices else choices.no_bench(old, new)))

    start = earlier.partition(SECTIONS)[0] if earlier else _render("head", title="dmagate", links={})
    links = ('<a href="#costs">Costs</a> ' if bench else "") + ('<a href="#audit">Audit</a> ' if audit else "")
    start = COST.sub(lambda slot: f"{slot[1]}{cost(slot[2])}", LINKS.sub(rf"\1{links}", start, count=1))
    encoded, functions = picture and b64encode(picture.encode()).decode(), audit and _by_function(audit)
    return start + SECTIONS + _render("sections", bench=bench, picture=encoded, audit=audit, functions=functions)
