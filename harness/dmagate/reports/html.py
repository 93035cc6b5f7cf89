"""One self-contained page: the findings, the matrix with each cell's evidence, the costs and the audit.

A bench or an audit may come after the run. So all that they decide lies behind SECTIONS or in a slot, and is written
anew without judging again. A large page is never held whole: it is made and written a cell at a time.
"""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import sha256
from html import unescape
from pathlib import Path
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

from dmagate.audit.model import Audit, Finding
from dmagate.bench.rows import Bench
from dmagate.gate.rules import RunJudgement
from dmagate.reports import causes, changes, choices, costs, coverage, markup, panel, pieces, shipping, wording
from dmagate.reports.page import Page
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

    environment = Environment(loader=FileSystemLoader(HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.finalize = lambda value: value if isinstance(value, Markup) else wording.plain(value)
    for name, file in (("style", "page.css"), ("script", "page.js")):
        text = (HERE / file).read_text()
        digest = b64encode(sha256(text.encode()).digest()).decode()
        environment.globals |= {name: Markup(text), f"{name}_digest": digest}
    environment.globals |= {"causes": causes, "changes": changes, "choices": choices, "costs": costs}
    environment.globals |= {"coverage": coverage, "pieces": pieces, "shipping": shipping}
    environment.globals |= {"markup": markup, "wording": wording, "count": count}
    return environment


def load_templates() -> None:
    """Compiling them takes longer than writing a small page, so a run does it while it waits for its first guest."""
    for file in HERE.glob("*.html.j2"):
        _environment().get_template(file.name)


def _render(template: str, **values: object) -> Iterator[str]:
    return _environment().get_template(f"{template}.html.j2").generate(**values)


def _by_function(audit: Audit) -> dict[str, list[Finding]]:
    """The function with the most findings first."""
    found: dict[str, list[Finding]] = {}
    for finding in audit.findings:
        found.setdefault(finding.functions[0], []).append(finding)
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), item[0])))


def gates_part(judgement: RunJudgement) -> Iterator[str]:
    yield from _render("report", judgement=judgement, page=(page := Page(judgement)))
    yield from (panel.of(case, case.cell, page) for case in judgement.cases if case.cell)


def page(judgement: RunJudgement, bench: Bench | None = None) -> str:
    return "".join(with_sections(gates_part(judgement), bench, None, None))


def with_sections(
    start: Iterable[str] | None, bench: Bench | None, picture: str | None, audit: Audit | None
) -> Iterator[str]:
    """Add the sections that follow the gate's part of a page, or make a page of them alone."""
    prices = Prices(bench) if bench else None

    @cache
    def cost(question: str) -> str:
        try:
            old, new, device, image = map(str, json.loads(unescape(question)))
        except (ValueError, TypeError):  # the page has been edited
            return ""
        return escape(wording.plain(prices.of(old, new, device, image) if prices else choices.no_bench(old, new)))

    links = ('<a href="#costs">Costs</a> ' if bench else "") + ('<a href="#audit">Audit</a> ' if audit else "")
    for piece in start or _render("head", title="dmagate", links={}):
        yield COST.sub(lambda slot: f"{slot[1]}{cost(slot[2])}", LINKS.sub(lambda slot: slot[1] + links, str(piece)))
    encoded, functions = picture and b64encode(picture.encode()).decode(), audit and _by_function(audit)
    yield SECTIONS
    yield from _render("sections", bench=bench, picture=encoded, audit=audit, functions=functions)
