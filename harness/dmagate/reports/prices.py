"""What it costs to go from one protection to another, by a bench's counts."""

from collections.abc import Sequence
from contextlib import suppress

from dmagate.bench.model import cycles_per_byte
from dmagate.bench.rows import Bench
from dmagate.reports.topic import some

STREAMS = ("tcp-rx", "tcp-tx")
INSTRUCTIONS, THROUGHPUT = "instructions_per_byte", "relative_throughput"

Counts = dict[str, float]


def _range(ratios: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.2f}" for each in (min(ratios), max(ratios))))


def _throughput(old: Counts, new: Counts) -> float | None:
    with suppress(KeyError, ZeroDivisionError):
        return new[THROUGHPUT] / old[THROUGHPUT] if THROUGHPUT in old else cycles_per_byte(old) / cycles_per_byte(new)
    return None


class Prices:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._counts = bench, dict[str, dict[tuple[str, str], Counts]]()
        for row in bench.rows:
            self._counts.setdefault(row.protection, {}).setdefault(row.key[:2], {})[row.metric] = row.value

    def of(self, old: str, new: str, device: str = "", image: str = "", *, briefly: bool = False) -> str:
        """On this device if the bench has it. `image` is the digest of the kernel that the question is about."""
        before, after = (self._counts.get(name, {}) for name in (old, new))
        keys = [key for key in after if after[key].get(INSTRUCTIONS) and before.get(key, {}).get(INSTRUCTIONS)]
        if not keys:
            return "" if briefly else f"unknown: the bench has no workload under both {old} and {new}"
        keys = [key for key in keys if key[1] == device] or keys
        keys = [key for key in keys if key[0] in STREAMS] or keys
        ratios = [after[key][INSTRUCTIONS] / before[key][INSTRUCTIONS] for key in keys]
        text = f"{_range(ratios)} times the instructions"
        if not briefly:
            text += f" per byte of {old} (counted)"
            if speeds := [speed for key in keys if (speed := _throughput(before[key], after[key]))]:
                text += f", and {_range(speeds)} times its throughput (modelled)"
            text += f", in {some((key[0] for key in keys), 4)} on {some(key[1] for key in keys)}"
        if image and (kernel := self._bench.kernel) and kernel.sha256 != image:
            text += f"; measured on another kernel, Linux {kernel.release} (image {kernel.sha256[:12]})"
        return text + ("" if self._bench.complete else "; the bench is incomplete")
