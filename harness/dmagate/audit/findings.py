"""Groups sightings by function, into findings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dmagate.audit import blame
from dmagate.audit.model import Finding
from dmagate.audit.sightings import Code, Flag, Sighting


def key_of(sighting: Sighting) -> tuple[str, str, str]:
    return sighting.kind, sighting.memory, sighting.code.function


def code_of(sightings: Iterable[Sighting]) -> set[Code]:
    return {code for each in sightings if each.has(Flag.IN_REACH) for code in (each.code, each.earlier) if code}


def lines_by_function(codes: Iterable[Code], lines: Mapping[int, str]) -> dict[str, list[str]]:
    found = defaultdict[str, set[str]](set)
    for code in codes:
        if code.pc in lines:
            found[code.function].add(lines[code.pc])
    return {function: sorted(places) for function, places in sorted(found.items())}


def group(sightings: Sequence[Sighting], setting: blame.Setting, lines: Mapping[int, str]) -> list[Finding]:
    groups = defaultdict[tuple[str, str, str], list[Sighting]](list)
    for sighting in sightings:
        if sighting.has(Flag.IN_REACH):
            groups[key_of(sighting)].append(sighting)

    def finding(alike: Sequence[Sighting]) -> Finding:
        first, codes = alike[0], code_of(alike)
        return Finding(
            protection=setting.protection,
            device=setting.device,
            kind=first.kind,
            memory=first.memory,
            functions=[first.code.function, *sorted({code.function for code in codes} - {first.code.function})],
            count=sum(each.count for each in alike),
            lines=lines_by_function(codes, lines),
            causes=sorted({blamed.reason.id for each in alike for blamed in blame.of(each, setting)}),
            polled=all(each.polled for each in alike),
        )

    return [finding(groups[key]) for key in sorted(groups)]
