"""Tells a cost that has grown from one that does not repeat."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from dmagate.bench.rows import Row, averaged

NOISY = tomllib.loads(Path(__file__).with_name("noise.toml").read_text())["figures"]
REPEATS = 0.03  # a figure whose range between runs is within this share of it


def noise_of(row: Row) -> float:
    """Its own label, or what is known of such figures, since an older bench.json has no labels."""
    names = {"workloads": row.workload, "protections": row.protection, "metric": row.metric}
    known = (each for each in NOISY if all(re.fullmatch(each[key], name) for key, name in names.items()))
    return max([row.noise or 0, *(max(each.get("share", 0) * row.value, each.get("amount", 0)) for each in known)])


def labelled(samples: Sequence[Row], runs: int) -> Iterator[Row]:
    """One row for each figure. Several runs measure the noise of the user's own kernel and devices."""
    for row in averaged(samples):
        measured = (row.spread or 0) * row.value if runs > 1 else 0
        noise = max(noise_of(row), measured if measured > max(REPEATS * row.value, row.floor) else 0)
        yield row.model_copy(update={"noise": float(f"{noise:.3g}")}) if noise and row.kind == "counted" else row


def has_grown(old: Row, new: Row, margin: float) -> bool:
    """Only the baseline's noise counts, so that a change cannot excuse itself by being erratic."""
    is_cost = not new.metric.startswith(("iotlb_hits", "bytes_per_", "address_bits", "received_share"))
    return is_cost and new.value - old.value > max(margin * old.value, old.floor) + noise_of(old)
