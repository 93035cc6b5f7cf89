"""Boots a guest with the counting plugin, and measures workloads in it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dmagate.bench import offload
from dmagate.bench.caches import Which
from dmagate.bench.growth import has_grown
from dmagate.bench.meter import Meter
from dmagate.bench.pair import Pair
from dmagate.bench.rows import Curve, Row, averaged, averaged_curves
from dmagate.cell.guests import GuestCache
from dmagate.cell.plan import why_no_guest
from dmagate.errors import Inconclusive, Missing, NotApplicable
from dmagate.machine import plugins
from dmagate.machine.spec import Spec
from dmagate.machine.tables import IOMMUS, NO_IOMMU, OFF, PROTECTIONS

# Properties that keep a device's thread from racing the CPU's, each with one that it goes beside
STEADY = {
    "x-soft-csum=on": "ioeventfd=off,tx=timer,x-txtimer=100000",  # virtio-net sends at the clock's next step
    "read-zeroes=off": "latency-ns=400000",  # the disk answers when the guest has gone to sleep
}
MOST_BOOTS = 3

Step = Callable[[Any], None]  # takes a Pair, or for a disk a Meter


@dataclass
class Measured:
    rows: list[Row] = field(default_factory=list)
    profiles: dict[str, Counter[str]] = field(default_factory=dict)
    problem: str = ""
    skipped: list[str] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)


def _measurable(spec: Spec, iotlb: int) -> Spec:
    lru = [text.replace("x-iotlb-size=65536", f"x-iotlb-size={iotlb},x-iotlb-lru=on") for text in spec.iommu.qemu]
    steady = [
        re.sub("|".join(STEADY), lambda found: f"{found[0]},{STEADY[found[0]]}", text) for text in spec.device.qemu
    ]
    return replace(
        spec,
        iommu=spec.iommu.model_copy(update={"qemu": tuple(lru)}),
        device=spec.device.model_copy(update={"qemu": tuple(steady)}),
        append=f"{spec.append} maxcpus=1 lpj=1000000",
        # With less memory the page allocator's batches are smaller than on a server, and sending thrashes them.
        qemu_arguments=("-smp", "2", "-m", "1024"),
        bursts=True,
        plugin="count",
    )


def _peer_of(spec: Spec) -> Spec:
    device = spec.device if offload.is_on(spec.device) else spec.peer
    return replace(spec, protection=PROTECTIONS[OFF], iommu=IOMMUS[NO_IOMMU], device=device, append="", bursts=True)


def run(spec: Spec, steps: Sequence[Step], *, iotlb: int, profile: bool, simulated: Which) -> Measured:
    outcome, guests, peers = Measured(), GuestCache(), GuestCache()
    where = f"{spec.protection.name}.{spec.device.name}"
    try:
        if reason := why_no_guest(spec):
            raise NotApplicable(reason)
        with plugins.shared(plugins.CountMemory) as (memory, guests.given):
            guest = guests.protected_guest(_measurable(spec, iotlb))
            meter = Meter(guest, memory, profile=profile, simulated=simulated)
        subject = Pair(meter, peers.guest(_peer_of(spec))[0]) if "network" in spec.device.can else meter
        for step in steps:
            try:
                step(subject)
            except NotApplicable as error:
                outcome.skipped.append(f"{where}: {error}")
            except Missing as error:
                outcome.problem = f"{where}: {error}"
            if reports := meter.guest.machine.console.reports:
                raise Inconclusive(f"the kernel reported a bug: {reports[0]}")
            outcome.rows, outcome.curves = list(averaged(meter.rows)), list(averaged_curves(meter.curves))
        outcome.profiles = {f"{workload}.{where}": counts for workload, counts in meter.profiles.items()}
    except NotApplicable as error:
        outcome.skipped.append(f"{where}: {error}")
    except Inconclusive as error:
        guests.look()
        outcome.problem = "\n  | ".join([f"{where}: {error}", *guests.last_words[-5:]])
    finally:
        guests.discard()
        peers.discard()
    return outcome


def confirmed(boot: Callable[[], Measured], baseline: Sequence[Row], margin: float) -> Measured:
    """Boot again if a cost has grown, and once more if the two boots disagree. The figure is their median."""
    before = {row.key: row for row in baseline if row.kind == "counted"}

    def grown(rows: Sequence[Row]) -> set[tuple[str, ...]]:
        return {row.key for row in rows if row.key in before and has_grown(before[row.key], row, margin)}

    outcome = boot()
    first = grown(outcome.rows)
    for _ in range(MOST_BOOTS - 1 if first and not outcome.problem else 0):
        again = boot()
        outcome.rows, outcome.problem = [*outcome.rows, *again.rows], again.problem
        outcome.curves = [*outcome.curves, *again.curves]
        if again.problem or grown(again.rows) == first:
            break
    return outcome
