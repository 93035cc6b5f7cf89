"""The order in which cells run, and which of them go to one worker. No verdict depends on either."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dmagate.cell.work import Task
from dmagate.machine.tables import Tables
from dmagate.results.model import FALSE_VALUES
from dmagate.scenarios.definition import Scenario

# Roughly the time of a cell, in boots, by its scenario or else its family
COSTS = {FALSE_VALUES: 8.0, "reach.idle": 2.5, "window.unbind": 0.6, "firewall": 0.8, "ring": 0.5, "sweep": 0.3}
USUAL_COST = 0.15
LONG = 2.0
SMALLEST_PART = 4.0  # a part costs a boot, and its worker has to start
STOCK = "strict"  # the most that any kernel claims on any machine


def cost_of(scenario: str) -> float:
    return COSTS.get(scenario) or COSTS.get(scenario.partition(".")[0], USUAL_COST)


def _by_boot(tasks: Iterable[Task]) -> list[list[Task]]:
    boots: dict[str, list[Task]] = {}
    for task in tasks:
        boots.setdefault(task.boot, []).append(task)
    return list(boots.values())


def in_order(tasks: Iterable[Task], scenarios: Mapping[str, Scenario], tables: Tables, hasty: bool) -> list[Task]:
    """The boots that can fail in the most ways come first, and in each the cells that catch the most in a second.

    Within that, the order costs the fewest boots and changes the guest's CPUs least. If `hasty`, it spends a boot so
    that no short cell waits for a long one.
    """

    def of_scenario(each: Scenario) -> tuple[bool, ...]:
        long = cost_of(each.name) >= LONG
        return hasty and long and not each.fresh, each.destructive, not each.fresh, not each.rule, long

    def of_boot(boot: Sequence[Task]) -> tuple[bool, int, bool]:
        protection = tables.protections[boot[0].key.protection]
        return protection.name != STOCK, -len(protection.claims), protection.as_found

    places = {each.name: place for place, each in enumerate(sorted(scenarios.values(), key=of_scenario))}
    boots = sorted(_by_boot(tasks), key=of_boot)
    return [task for boot in boots for task in sorted(boot, key=lambda task: places[task.key.scenario])]


def _parts(boot: Sequence[Task], limit: float) -> Iterator[Task]:
    """A long cell takes no others with it, so those keep their guest."""
    filled, part, alone = 0.0, 0, 0
    for task in boot:
        if (cost := cost_of(task.key.scenario)) >= max(limit / 2, SMALLEST_PART):
            yield replace(task, part=(alone := alone - 1))
            continue
        if filled >= limit:
            filled, part = 0, part + 1
        filled += cost
        yield replace(task, part=part)


def divided(tasks: Sequence[Task], workers: int) -> list[Task]:
    """Splits each boot that is longer than one worker's share. The longest parts of those go first."""

    def total(some: Iterable[Task]) -> float:
        return sum(cost_of(task.key.scenario) for task in some)

    share = max(total(tasks) / workers, SMALLEST_PART)
    if all(total(boot) <= share for boot in _by_boot(tasks)):
        return list(tasks)
    parts = _by_boot(
        task for boot in _by_boot(tasks) for task in (_parts(boot, share) if total(boot) > share else boot)
    )
    return [task for part in sorted(parts, key=total, reverse=True) for task in part]
