"""Groups sightings by what one fix would remove, and ranks those causes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dmagate.audit import blame
from dmagate.audit.blame import Blame, Reason, Setting
from dmagate.audit.findings import key_of, lines_by_function
from dmagate.audit.model import Cause, Kind, Places
from dmagate.audit.sightings import Code, Flag, Seen, Sighting
from dmagate.machine.tables import Weakness

# A device that can change a pointer has the kernel. One that can read an address has only a first step.
WORST_FIRST: tuple[Kind, ...] = ("pointer-trusted", "double-read", "pointer-exposed")

Evidence = Sequence[tuple[Sighting, Blame]]


def _evidence(seen: Seen, setting: Setting) -> dict[str, Evidence]:
    # Code that runs after the probe too is no probing, whichever way the bytes were in reach each time.
    working = {each.code for each in seen.sightings if not each.probing}
    found = defaultdict[str, list[tuple[Sighting, Blame]]](list)
    for sighting in seen.sightings:
        for blamed in blame.of(replace(sighting, probing=sighting.code not in working), setting):
            found[blamed.reason.id].append((sighting, blamed))
    return dict(found)


def _is_broad(reason: Reason, setting: Setting) -> bool:
    """Where the protection claims to stop the weakness, each function that meets it is a breach."""
    return reason.weakness is not None and reason.weakness not in setting.claims


def _places(evidence: Evidence, setting: Setting) -> Places:
    reason = evidence[0][1].reason
    if _is_broad(reason, setting):
        return dict.fromkeys(sorted({f"the mapping by {blamed.route}" for _, blamed in evidence if blamed.route}), 1)
    codes = {(sighting.kind, blamed.code) for sighting, blamed in evidence}
    return dict(sorted(Counter(f"{kind} in {code.function}" for kind, code in codes).items()))


def _cause(evidence: Evidence, setting: Setting, lines: Mapping[int, str]) -> Cause:
    exposed = [(sighting, blamed) for sighting, blamed in evidence if sighting.has(Flag.IN_REACH)]
    reason = min((blamed.reason for _, blamed in exposed), key=lambda each: each.title)
    counts = Counter[str]()
    for sighting, blamed in exposed:
        counts[blamed.code.function] += sighting.count
    codes: set[Code] = {blamed.code for _, blamed in exposed}
    return Cause(
        protection=setting.protection,
        device=setting.device,
        id=reason.id,
        title=reason.title,
        fix=reason.fix,
        kinds=[kind for kind in WORST_FIRST if any(sighting.kind == kind for sighting, _ in exposed)],
        memory="coherent" if all(sighting.memory == "coherent" for sighting, _ in exposed) else "streaming",
        functions=sorted(counts, key=lambda function: (-counts[function], function)),
        findings=len({key_of(sighting) for sighting, _ in exposed}),
        count=counts.total(),
        lines=lines_by_function(codes, lines),
        broad=_is_broad(reason, setting),
        places=_places(evidence, setting),
    )


def group(seen: Seen, setting: Setting, lines: Mapping[int, str]) -> list[Cause]:
    """The worst first, and among equals the one whose fix removes the most findings."""
    exposed = (each for each in _evidence(seen, setting).values() if any(s.has(Flag.IN_REACH) for s, _ in each))
    causes = [_cause(evidence, setting, lines) for evidence in exposed]
    return sorted(causes, key=lambda cause: (WORST_FIRST.index(cause.kinds[0]), -cause.findings, cause.id))


def possible(seen: Seen, setting: Setting) -> dict[str, Places]:
    """What another run of the same kernel may find, since a timer or the allocator decides whether it shows.

    Each entry rests on something that this run did see, and none is a weakness that the protection claims to stop.
    """
    evidence, found = _evidence(seen, setting), defaultdict[str, Places](dict)
    if seen.late_unmaps and Weakness.WINDOW not in setting.claims:
        found[blame.late(setting.network).id] = {}
    if Weakness.SUBPAGE in setting.claims:
        return dict(found)
    for name, each in evidence.items():
        if not any(sighting.has(Flag.IN_REACH) for sighting, _ in each):
            found[name] = _places(each, setting)
    for route, flags in seen.loans:
        reasons = [blame.leftovers(route)] if route.writable and Weakness.STALE not in setting.claims else []
        if flags & (Flag.BESIDE | Flag.UNBOUNDED):
            reasons.append(blame.shared_page(route))
            reasons += [each for each in (blame.SHARED_INFO, blame.NEIGHBOUR) if each.id in evidence]
        for reason in reasons:
            found[reason.id][f"the mapping by {route}"] = 1
    return dict(sorted(found.items()))
