"""Sets a run's protections side by side: which one blocks an exposed cell, and what each step up gains and costs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from dmagate.bench.rows import Bench
from dmagate.gate.scope import is_judged
from dmagate.reports.prices import Prices
from dmagate.reports.topic import Fact, Topic, count, some
from dmagate.results.model import WHOLE, Cell, Claims, Results, Verdict

OFF, NO_IOMMU = "off", "none"


def no_bench(old: str, new: str) -> str:
    return f"not measured; dmagate bench -p {old},{new} with the same --kernel and --out counts it"


def _by_strength(names: Iterable[str], claims: Mapping[str, Claims]) -> list[str]:
    """The weakest first. One that is not on record comes last."""
    order = sorted(claims, key=lambda name: len(claims[name].weaknesses))
    return sorted(dict.fromkeys(names), key=lambda name: [*order, name].index(name))


def _pairs(names: Iterable[str], claims: Mapping[str, Claims]) -> Iterator[tuple[str, str]]:
    """Each protection, after the one that it would replace: the one that it extends, or else the next weaker."""
    order = _by_strength(names, claims)
    for place, new in enumerate(order):
        if place and new in claims and not claims[new].as_found:
            parent = claims[new].extends
            yield parent if parent in order else order[place - 1], new


def _unclaimed(name: str, claims: Mapping[str, Claims]) -> list[str]:
    every = dict.fromkeys(weakness for known in claims.values() for weakness in known.weaknesses)
    return [weakness for weakness in every if weakness not in claims[name].weaknesses]


def _selection(name: str, claims: Mapping[str, Claims]) -> str:
    if (known := claims.get(name)) is None or known.append is None:
        return f"{name}, whose boot arguments are not on record"
    text = f"{name}, booted with {known.append or 'no arguments'}"
    if known.options:
        text += f", in a kernel with {', '.join(f'CONFIG_{option}' for option in known.options)}"
    return text + (f", on a machine set up for it ({known.summary})" if known.changes_machine else "")


def _stops(other: Cell, exposed: Cell) -> bool:
    """A variant that the other cell did not judge may well be open there too."""
    hit = [name for name, variant in exposed.variants.items() if variant.verdict is Verdict.EXPOSED]
    verdicts = {name: variant.verdict for name, variant in other.variants.items()}
    whole = is_judged(other) and other.verdict is Verdict.BLOCKED and Verdict.INCONCLUSIVE not in verdicts.values()
    return whole and (WHOLE in (*verdicts, *hit) or all(verdicts.get(name) is Verdict.BLOCKED for name in hit))


def _fact(name: str, cells: Sequence[Cell], among: Sequence[Cell]) -> Fact:
    """By weakness. A scenario that is not in it on every device names those on which it is."""
    ids, names = {cell.id for cell in cells}, dict[str, dict[str, list[str]]]()
    partial = {cell.scenario for cell in among if cell.id not in ids}
    several = len({cell.iommu for cell in among}) > 1
    for cell in cells:
        places = names.setdefault(cell.weakness, {}).setdefault(cell.scenario, [])
        places += [cell.device + (f"/{cell.iommu}" if several else "")] if cell.scenario in partial else []
    listed = {
        weakness: ", ".join(each + (f" on {some(on, 4, '+')}" if on else "") for each, on in found.items())
        for weakness, found in names.items()
    }
    text = "; ".join(f"{weakness} ({scenarios})" for weakness, scenarios in listed.items())
    return Fact(name, f"{count(len(cells))}: {text}" if cells else "no cell of this run", [cell.id for cell in cells])


class Comparison(NamedTuple):
    closed: list[Cell]
    open: list[Cell]
    opened: list[Cell]
    unknown: list[Cell]


class Choices:
    def __init__(self, results: Results, bench: Bench | None = None) -> None:
        self.results, self._prices = results, Prices(bench) if bench else None
        self._order = _by_strength((cell.protection for cell in results.cells), results.claims)
        # One that takes whatever mode it finds has no arguments to give.
        self._unnamed = {name for name, known in results.claims.items() if known.as_found}
        self.compared = cache(self._compared)
        self._alike: dict[tuple[str, str], list[Cell]] = {}
        self._applying: dict[str, list[Cell]] = {}  # by protection
        self._remedies: dict[str, Cell | None] = {}
        for cell in sorted(results.cells, key=lambda cell: self._order.index(cell.protection)):
            self._alike.setdefault((cell.scenario, cell.device), []).append(cell)
            if cell.verdict is not Verdict.NOT_APPLICABLE:
                self._applying.setdefault(cell.protection, []).append(cell)

    def twins(self, cell: Cell) -> list[Cell]:
        """The same fault under the other protections, the weakest first."""
        alike, iommus = self._alike.get((cell.scenario, cell.device), ()), (cell.iommu, NO_IOMMU)
        return [each for each in alike if each.id != cell.id and (each.iommu in iommus or iommus[0] == NO_IOMMU)]

    def claimed(self, cell: Cell) -> int:
        """How many weaknesses its protection claims."""
        return len(known.weaknesses) if (known := self.results.claims.get(cell.protection)) else 0

    def remedy(self, cell: Cell) -> Cell | None:
        if cell.verdict is not Verdict.EXPOSED:
            return None
        if cell.id not in self._remedies:
            blocked = [each for each in self.twins(cell) if each.verdict is Verdict.BLOCKED and each.protection != OFF]
            blocked.sort(key=lambda each: each.protection in self._unnamed)
            self._remedies[cell.id] = next((each for each in blocked if _stops(each, cell)), None)
        return self._remedies[cell.id]

    def selection(self, protection: str) -> str:
        return _selection(protection, self.results.claims)

    def cost(self, old: str, new: str, device: str = "", *, briefly: bool = False) -> str:
        return self._prices.of(old, new, device, self.results.kernel.sha256, briefly=briefly) if self._prices else ""

    def _compared(self, old: str, new: str) -> Comparison:
        closed, open_, opened, unknown = found = Comparison([], [], [], [])
        for cell in self._applying.get(new, []):
            twin = next((each for each in self.twins(cell) if each.protection == old and is_judged(each)), None)
            if is_judged(cell) and cell.verdict is Verdict.EXPOSED:
                (opened if twin and twin.verdict is Verdict.BLOCKED else open_).append(cell)
            elif not twin or not _stops(cell, twin):
                unknown.append(cell)
            elif twin.verdict is Verdict.EXPOSED:
                closed.append(cell)
        # An exposure that the new protection was not tested against has not gone away.
        for cell in (c for c in self._applying.get(old, []) if c.verdict is Verdict.EXPOSED):
            if not any(c.protection == new and c.verdict is not Verdict.NOT_APPLICABLE for c in self.twins(cell)):
                unknown.append(cell)
        return found

    def gains(self, old: str, new: str) -> list[Fact]:
        cells, compared = self._applying.get(new, []), self.compared(old, new)
        found = dict(zip(("closes", "stays open", "opens", "not compared"), compared, strict=True))
        among = [*cells, *compared.unknown]
        facts = [_fact(name, each, among) for name, each in found.items() if each or name in ("closes", "stays open")]
        tested = {cell.weakness for cell in cells if is_judged(cell)}
        if untested := [each for each in _unclaimed(new, self.results.claims) if each not in tested]:
            facts.append(Fact("neither claimed nor tested here", ", ".join(untested)))
        return facts

    def pairs(self) -> list[tuple[str, str]]:
        return list(_pairs((cell.protection for cell in self.results.cells if is_judged(cell)), self.results.claims))

    def step(self, old: str, new: str) -> Topic:
        """All but its cost."""
        return Topic(f"From {old} to {self.selection(new)}", self.gains(old, new))

    def steps(self) -> Iterator[Topic]:
        for old, new in self.pairs():
            step = self.step(old, new)
            yield Topic(step.title, [*step.facts, Fact("costs", self.cost(old, new) or no_bench(old, new))])


def of_bench(bench: Bench, results: Results | None) -> Iterator[Topic]:
    """The same steps, from the side of their costs. Without a run of the same kernel there are only claims."""
    run, prices = Choices(results) if results and results.kernel == bench.kernel else None, Prices(bench)
    tested = {cell.protection for cell in run.results.cells if is_judged(cell)} if run else set()
    measured = (row.protection for row in bench.rows if row.metric == "instructions_per_byte")
    for old, new in _pairs((name for name in measured if name in bench.claims), bench.claims):
        before, after = (bench.claims[name].weaknesses for name in (old, new))
        facts = [
            Fact("claims to close", ", ".join(each for each in after if each not in before) or "nothing more"),
            Fact("does not claim", ", ".join(_unclaimed(new, bench.claims)) or "nothing"),
            Fact("not tested", f"dmagate run -p {old},{new} with the same --kernel and --out tests these claims"),
        ]
        facts = run.gains(old, new) if run and {old, new} <= tested else facts
        yield Topic(f"From {old} to {_selection(new, bench.claims)}", [*facts, Fact("costs", prices.of(old, new))])
