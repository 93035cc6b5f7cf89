"""Reads a guest's counters, and turns their growth into figures."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from statistics import fmean, median
from typing import Any

from dmagate.architectures.pages import page_size
from dmagate.bench import caches
from dmagate.bench.relay import await_quiet
from dmagate.bench.rows import Curve, Kind, Row
from dmagate.devices.reach import reach_map
from dmagate.errors import Inconclusive, Missing, Mistimed, Piece
from dmagate.machine import plugins
from dmagate.machine.spec import DUT
from dmagate.scenarios.guest import Guest

# The IOMMU driver's operations, which are called through pointers and so not inlined. Newer drivers share their
# page table code.
OPERATIONS = ("intel_iommu_{}_pages", "intel_iommu_{}", r"(pt_iommu_\w+|vtdss|x86_64)_{}_(pages|range)")
LEND = ("dma_map_phys", "dma_map_page_attrs")  # where the kernel has both, the second calls the first
ALWAYS_MAPPING = ("deferred", "strict", "untrusted")
CODE = {1: "swiotlb_bounce", 2: r"_*memcpy(_orig|_erms)?"}  # by the plugin's CODE_ numbers
ARENA = f"/sys/kernel/debug/dma_arena/{DUT.pci_address}"
ARENA_COPIES = ("shadow_bytes", "head_bytes", "sealed_bytes", "unpinned_bytes")
PER_PACKET = ("maps", "unmaps", "invalidations", "iotlb_hits", "iotlb_misses")
SAMPLES, MOST_SAMPLES, TRIES = 2, 5, 4
AGREEMENT = 0.01  # a sample is taken again until two have instructions this close to the median

Counts = Mapping[str, float]
Figure = tuple[str, float, str]  # metric, value, unit
# Does some work, leaves the guest idle or stopped, and returns its payload bytes and its packets or requests.
Work = Callable[[], tuple[int, int]]


def agree(samples: list[Counts]) -> bool:
    """A rare event, such as a refill of the page allocator's lists, spoils only the sample that it falls in."""
    costs = [sample["instructions"] / sample["payload"] for sample in samples]
    return sum(abs(cost - median(costs)) <= AGREEMENT * median(costs) for cost in costs) >= SAMPLES


class Meter:
    def __init__(self, guest: Guest, memory: plugins.CountMemory, *, profile: bool, simulated: caches.Which) -> None:
        self.guest, self._memory, self.rows, self.curves = guest, memory, list[Row](), list[Curve]()
        self.traffic: Counts = {}  # what has passed the device under test, if it is a NIC
        self._aside: int | None = None  # a CPU that runs another job
        self.profiles: dict[str, Counter[str]] = {}
        self._symbols = guest.stops.symbols
        for verb in ("map", "unmap"):
            found = self._symbols.entries(*(pattern.format(verb) for pattern in OPERATIONS))
            if not found and guest.machine.spec.protection.iommu:
                raise Inconclusive(f"the guest's kallsyms has no function by which VT-d's driver is known to {verb}")
            setattr(memory, verb, plugins.Entries(*found))
        memory.code, memory.profile = plugins.ranges(self._symbols.ranges(CODE)), profile
        guest.agent.shell("mkdir -p /tmp; mount -t debugfs none /sys/kernel/debug || true")
        if guest.agent.read_file(f"{guest.driver.sysfs}/dma_protection") and not guest.agent.read_file(ARENA):
            raise Inconclusive("the kernel does not tell how much it copies (CONFIG_DEBUG_FS)")
        if guest.machine.spec.protection.name == "untrusted" and not self._symbols.ranges({1: CODE[1]}):
            raise Inconclusive(f"the guest's kallsyms has no {CODE[1]}")
        if caches.Which.LLC in simulated:
            if not (found := self._symbols.entries(*LEND)):
                raise Inconclusive(f"the guest's kallsyms has no {LEND[-1]}")
            memory.lend = plugins.Entries(*found)
        caches.prepare(memory, simulated, guest.observer.iommu(DUT.id).tables)
        plugins.arm(memory, guest.agent)

    def require(self, what: str, *options: str) -> None:
        if missing := self.guest.machine.spec.kernel.lacks(options):
            raise Missing(Piece.OPTION, f"{what} needs {', '.join(missing)}; build the kernel with that")

    def _where(self, workload: str) -> dict[str, Any]:
        spec = self.guest.machine.spec
        return {"workload": workload, "protection": spec.protection.name, "device": spec.device.name}

    def note(self, workload: str, metric: str, value: float, unit: str, kind: Kind = "counted") -> None:
        self.rows.append(Row(**self._where(workload), metric=metric, value=value, unit=unit, kind=kind))

    def _note_curves(self, workload: str, grown: Counts) -> None:
        for metric, points, unit in caches.curves(grown):
            self.curves.append(Curve(**self._where(workload), metric=metric, points=points, unit=unit))

    @contextmanager
    def setting_aside(self, cpu: int) -> Iterator[None]:
        """What this CPU does is counted as the search's, and not as the workload's."""
        self._aside = cpu
        try:
            yield
        finally:
            self._aside = None

    def _copied_by_arena(self) -> int:
        lines = (self.guest.agent.read_file(ARENA) or "").splitlines()
        return sum(int(value) for name, value in map(str.split, lines) if name in ARENA_COPIES)

    def _from_outside(self) -> Counts:
        await_quiet(self.guest.machine)
        names = ("instructions", "moved", "bounced", "maps", "unmaps", "loans")
        cpus = [cpu for number, cpu in enumerate(self._memory.counts) if number != self._aside]
        counts = Counter({name: sum(getattr(cpu, name) for cpu in cpus) for name in names})
        iommu = self.guest.observer.iommu(DUT.id)
        counts.update(invalidations=iommu.invalidations, iotlb_hits=iommu.hits, iotlb_misses=iommu.misses)
        if self._aside is not None:
            counts["search_instructions"] = self._memory.counts[self._aside].instructions
        return {**counts, **self.traffic, **caches.read(self._memory, self._aside)}

    def _by_function(self) -> Counter[str]:
        counts = Counter[str]()
        for block in filter(lambda block: block.instructions, self._memory.blocks if self._memory.profile else ()):
            counts[self._symbols.name(block.pc) if block.pc > 1 else "(user space)"] += block.instructions
        return counts

    def _figures(self, grown: Counts, unit: str) -> Iterator[Figure]:
        payload, packets = grown["payload"], grown["packets"]
        if not grown["instructions"] or not packets:
            raise Inconclusive("the workload did no work")
        if self.guest.machine.spec.protection.name in ALWAYS_MAPPING and not (grown["maps"] and grown["unmaps"]):
            raise Inconclusive("the kernel maps or unmaps by another function than the one that is counted")
        yield "instructions_per_byte", grown["instructions"] / payload, "instructions/byte"
        yield "memory_traffic_per_byte", grown["moved"] / payload, "bytes/byte"
        yield f"bytes_per_{unit}", payload / packets, "bytes"
        for name in PER_PACKET:
            yield f"{name}_per_{unit}", grown[name] / packets, f"1/{unit}"
        if self._memory.lend[0]:
            yield f"loans_per_{unit}", grown["loans"] / packets, f"1/{unit}"
            yield "received_share", grown["own_received"] / payload, "bytes/byte"
        if self._aside is not None:
            yield "search_instructions_per_byte", grown["search_instructions"] / payload, "instructions/byte"

    def _reading(self, work: Work, size: float, done: Counter[str]) -> Counts:
        """Do `size` bytes of work, and return the mean of the counters over its second half.

        A sender fills its socket in gulps. One reading would catch it with more or less of that work done ahead.
        """
        start, readings = done["payload"], list[Counts]()
        while not readings or done["payload"] - start < size:
            payload, packets = work()
            done.update(payload=payload, packets=packets)
            if done["payload"] - start >= size / 2:
                readings.append({**self._from_outside(), **done})
        return {name: fmean(reading[name] for reading in readings) for name in readings[0]}

    def _sampled(self, workload: str, work: Work, size: float, unit: str, finish: Callable[[], int]) -> list[Figure]:
        """The agent cannot be asked while the clock is held, so the kernel's own counts span all the work."""
        copied, done = self._copied_by_arena(), Counter[str]()
        samples, figures = list[Counts](), list[Figure]()
        try:
            before, profile = self._reading(work, size, done), self._by_function()
            while len(samples) < MOST_SAMPLES and not agree(samples):
                after = self._reading(work, size, done)
                samples.append({name: after[name] - before[name] for name in after})
                figures += self._figures(samples[-1], unit)
                before = after
        except Mistimed:
            self.guest.machine.monitor.command("clock-release")
            raise
        if profile := self._by_function() - profile:
            self.profiles[workload] = profile
        for sample in samples:
            self._note_curves(workload, sample)
        total = done["payload"] + finish()
        self.guest.machine.monitor.command("clock-release")
        by_arena = (self._copied_by_arena() - copied) / total
        return figures + [("copied_per_byte", by_arena + s["bounced"] / s["payload"], "bytes/byte") for s in samples]

    def measure(
        self,
        workload: str,
        work: Work,
        size: float = 0,
        unit: str = "packet",
        only: str | tuple[str, ...] = "",
        finish: Callable[[], int] = lambda: 0,
    ) -> None:
        """Note all the costs of a workload that is under way, or those whose names start with `only`.

        A sample repeats `work` until `size` bytes have passed.
        `finish` leaves the guest running and idle, and returns the payload bytes that passed meanwhile.
        """
        for _ in range(TRIES):
            with suppress(Mistimed):
                for figure in self._sampled(workload, work, size, unit, finish):
                    if figure[0].startswith(only):
                        self.note(workload, *figure)
                return
        raise Inconclusive(f"{workload} does not let the guest go idle")

    def measure_search(self, workload: str, step: Callable[[], None], steps: int) -> None:
        """Note the curves of the job that is set aside, with no traffic. The first round warms the cache."""
        readings = []
        for _ in range(2):
            for _ in range(steps):
                step()
            readings.append(self._from_outside())
        self.guest.machine.monitor.command("clock-release")
        self._note_curves(workload, {name: value - readings[0][name] for name, value in readings[1].items()})

    def note_dma_memory(self, workload: str) -> None:
        """Caches keep what the busiest moment needed, which the clock decides. Without an IOMMU nobody can tell."""
        if self.guest.observer.iommu(DUT.id).tables:
            pages = {way.physical for way in reach_map(self.guest.observer, DUT.id) if way.live}
            self.note(workload, "dma_memory", len(pages) * page_size(), "bytes", "timed")
