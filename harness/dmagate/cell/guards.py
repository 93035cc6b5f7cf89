"""Ties kernel files to cells: which cells a change concerns, and where to look when one fails."""

from collections.abc import Iterable, Sequence
from posixpath import normpath

from dmagate.cell.plan import CellKey
from dmagate.machine.tables import Tables

OF_DAMN = "net/core/damn.c"


def _overlap(one: str, other: str) -> bool:
    one, other = f"{one.strip('/')}/", f"{other.strip('/')}/"
    return one.startswith(other) or other.startswith(one)


def _any_overlap(paths: Iterable[str], others: Sequence[str]) -> bool:
    return any(_overlap(path, other) for path in paths for other in others)


def touched(sources: Sequence[str], changed: Iterable[str]) -> bool:
    """A changed path may be a folder, and may begin with the way to the kernel's tree."""
    paths = [normpath(line.strip()).split("/") for text in changed for line in text.splitlines() if line.strip()]
    tails = ("/".join(parts[start:]) for parts in paths for start in range(len(parts)))
    return ["."] in paths or _any_overlap(tails, sources)


def driver_of(device: str, tables: Tables) -> list[str]:
    """Its sources under drivers/, less those that every device has."""
    common = set.intersection(*(set(each.sources) for each in tables.devices.values() if each.sources))
    return [path for path in tables.devices[device].sources if path.startswith("drivers/") and path not in common]


def on_device(guards: Sequence[str], device: str, tables: Tables) -> list[str]:
    """A scenario's guards, less what only other devices use, and with this one's driver."""
    own, every = tables.devices[device].sources, [path for each in tables.devices.values() for path in each.sources]
    driver = driver_of(device, tables)
    kept = [guard for guard in guards if _any_overlap([guard], own) or not _any_overlap([guard], every)]
    # A folder that holds several drivers gives way to this one.
    kept = [guard for guard in kept if not any(path.startswith(guard) for path in driver)]
    return [*kept, *(path for path in driver if not _any_overlap([path], kept))]


def concerning(guards: Sequence[str], key: CellKey, tables: Tables) -> list[str]:
    """As `on_device`, and less the code of a defence that the cell does not run."""
    with_damn = any("DAMN" in option for option in tables.protections[key.protection].options)
    return [guard for guard in on_device(guards, key.device, tables) if with_damn or guard != OF_DAMN]
