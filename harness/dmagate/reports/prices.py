"""What it costs to go from one protection to another, by a bench's counts."""

from collections.abc import Sequence

from pydantic import ValidationError

from dmagate.bench import experiments, hardware, model
from dmagate.bench.rows import Bench
from dmagate.reports.topic import some

STREAMS, OFFLOADED = ("tcp-rx", "tcp-tx"), ("offload.rx", "offload.tx")
INSTRUCTIONS, THROUGHPUT = "instructions_per_byte", "relative_throughput"

Counts = dict[str, float]


def _range(ratios: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.2f}" for each in (min(ratios), max(ratios))))


class Prices:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._counts = bench, dict[str, dict[tuple[str, str], Counts]]()
        for row in bench.rows:
            self._counts.setdefault(row.protection, {}).setdefault(row.key[:2], {})[row.metric] = row.value

    def _throughput(self, workload: str, old: Counts, new: Counts) -> float | None:
        """Without `off` the bench has no modelled rows, but streams with no offloads need none."""
        if old.get(THROUGHPUT) and THROUGHPUT in new:
            return new[THROUGHPUT] / old[THROUGHPUT]
        pair = model.Counts(old), model.Counts(new)
        if workload.startswith(("offload.", "corun")) or not all(map(experiments.is_stream, pair)):
            return None
        try:
            machine = hardware.Hardware.model_validate(self._bench.machine, strict=False)
        except ValidationError:  # the file is another release's
            machine = hardware.of_the_paper()
        before, after = (experiments.one_core(each, each, machine).gigabits for each in pair)
        return after / before

    def _offloaded(self, before: dict[tuple[str, str], Counts], after: dict[tuple[str, str], Counts]) -> str:
        speeds = {key[0]: self._throughput(key[0], before.get(key, {}), after[key]) for key in after}
        ways = zip(OFFLOADED, ("receive", "send"), strict=True)
        said = " and ".join(f"{speeds[name]:.2f} to {way}" for name, way in ways if speeds.get(name))
        return f"; with TSO and LRO, a core's throughput is multiplied by {said} (modelled)" if said else ""

    def of(self, old: str, new: str, device: str = "", image: str = "", *, briefly: bool = False) -> str:
        """On this device if the bench has it. `image` is the digest of the kernel that the question is about."""
        before, after = (self._counts.get(name, {}) for name in (old, new))
        keys = [key for key in after if after[key].get(INSTRUCTIONS) and before.get(key, {}).get(INSTRUCTIONS)]
        if not keys:
            return "" if briefly else f"unknown: the bench has no workload under both {old} and {new}"
        keys = [key for key in keys if key[1] == device] or keys
        for preferred in (STREAMS, OFFLOADED):
            keys = [key for key in keys if key[0] in preferred] or keys
        ratios = [after[key][INSTRUCTIONS] / before[key][INSTRUCTIONS] for key in keys]
        text = f"{_range(ratios)} times the instructions"
        if not briefly:
            text += f" per byte of {old} (counted)"
            speeds = [speed for key in keys if (speed := self._throughput(key[0], before[key], after[key]))]
            offloaded = "" if keys[0][0].startswith("nvme") else self._offloaded(before, after)
            if speeds and not offloaded:
                text += f", and {_range(speeds)} times its throughput (modelled)"
            text += f", in {some((key[0] for key in keys), 4)} on {some(key[1] for key in keys)}{offloaded}"
        if image and (kernel := self._bench.kernel) and kernel.sha256 != image:
            text += f"; measured on another kernel, Linux {kernel.release} (image {kernel.sha256[:12]})"
        return text + ("" if self._bench.complete else "; the bench is incomplete")
