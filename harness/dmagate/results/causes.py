"""Joins what several cells, or several shards, have seen of one cause."""

from collections.abc import Iterable

from dmagate.results.model import Breach

MAX_TRACES = 8


def _add_traces(known: Breach, more: Breach) -> None:
    """One mapping may be lost on several paths, and each has a trace of its own."""
    for title, lines in more.traces.items():
        alike = [name for name in known.traces if name.startswith(title.partition(" (")[0])]
        if len(known.traces) < MAX_TRACES and all(_path(known.traces[name]) != _path(lines) for name in alike):
            known.traces[f"{title.partition(' (')[0]} (path {len(alike) + 1})" if alike else title] = lines


def _path(trace: list[str]) -> list[str]:
    return [frame.partition("+")[0] for frame in trace[1:] if not frame.startswith("?")][:3]


def joined(breaches: Iterable[Breach]) -> list[Breach]:
    found: dict[str, Breach] = {}
    for each in breaches:
        if not (known := found.get(each.key)):
            found[each.key] = each.model_copy(deep=True)
            continue
        known.count += each.count
        known.check = known.check or each.check
        known.cells = list(dict.fromkeys([*known.cells, *each.cells]))
        _add_traces(known, each)
    return sorted(found.values(), key=lambda each: (each.id, each.key))
