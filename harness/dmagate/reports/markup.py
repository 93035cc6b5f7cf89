"""The page's small parts. Each escapes the text that it is given, except in an argument named `inner`.

They are not macros, since a template takes several times as long, and a page may have ten thousand cells.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from html import escape

from dmagate.reports.topic import Fact, Topic, count
from dmagate.reports.wording import plain

BETWEEN = re.compile(r"([,;]? )")  # words


@lru_cache(maxsize=1024)
def text(value: str) -> str:
    return escape(plain(value))


def link(name: str, anchor: str = "") -> str:
    return f'<a href="#{text(anchor or name)}">{text(name)}</a>'


def verdict_class(verdict: str) -> str:
    return verdict.replace("/", "-")


def pre(lines: Iterable[str]) -> str:
    return "<pre>" + escape("\n".join(map(plain, lines))) + "</pre>\n"


@lru_cache
def heading(title: str, level: int = 3) -> str:
    return f"<h{level}>{text(title[:1].upper() + title[1:])}</h{level}>\n"


def blocks(titled: Mapping[str, Sequence[str]], level: int = 3) -> str:
    return "".join(heading(title, level) + pre(lines) for title, lines in titled.items() if lines)


def details(summary: str, inner: str, *, opened: bool = False) -> str:
    return f"<details{' open' if opened else ''}><summary>{text(summary)}</summary>{inner}</details>\n"


def wide(label: str, inner: str) -> str:
    """What is wider than the window scrolls by itself, also from the keyboard."""
    return f'<div class="wide" role="group" tabindex="0" aria-label="{text(label)}">{inner}</div>\n'


@lru_cache
def headings(*names: str) -> str:
    return "<thead><tr>" + "".join(f'<th scope="col">{text(name)}</th>' for name in names) + "</tr></thead>\n"


def table(title: str, names: Sequence[str], inner: Iterable[str]) -> str:
    return heading(title) + wide(title, f"<table>{headings(*names)}{''.join(inner)}</table>")


def _linked(fact: Fact, anchors: Mapping[str, str]) -> str:
    """Each id becomes a link. Those that the text has no room for are listed below it."""
    links = {text(name): link(name, anchors[name]) for name in fact.cells if name in anchors}
    said = "".join([links.pop(word, word) for word in BETWEEN.split(text(fact.text))])
    rest = "".join(f"<li>{each}</li>" for each in links.values())
    return said + (details(f"Links to {count(len(links))}", f"<ul>{rest}</ul>") if rest else "")


def facts(found: Iterable[Fact], anchors: Mapping[str, str], inner: str = "") -> str:
    items = (
        f"<dt>{text(each.name or 'why')}</dt><dd>{_linked(each, anchors) if each.cells else text(each.text)}</dd>\n"
        for each in found
    )
    return f"<dl>{''.join(items)}{inner}</dl>\n"


def cost(old: str, new: str, device: str, image: str) -> str:
    """A slot, which is filled from whatever bench the folder has."""
    return f'<dt>costs</dt><dd data-cost="{text(json.dumps([old, new, device, image]))}"></dd>\n'


def topic(told: Topic, anchors: Mapping[str, str]) -> str:
    """All but its title."""
    return facts(told.facts, anchors) + blocks({**told.blocks, "the waiver": told.toml}, 4)


def command(line: str, level: int = 3) -> str:
    if not line:
        return ""
    # What is shown has its control characters spelt out, and what is copied must not.
    exact = "" if line.isprintable() else text(json.dumps(line))
    button = f'<button type="button" class="copy" data-command="{exact}">Copy the command</button>'
    return (
        f'{heading("to repeat it", level)}{pre([line])}<p class="scripted">{button} <span role="status"></span></p>\n'
    )
