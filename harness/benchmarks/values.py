"""Holds the sweep of false values against its targets, and exits 1 if one is missed. It needs an idle core."""

import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from dmagate import cli
from dmagate.values.branch import Branch, Outcome

LEAST_RATE, LONGEST_CRASH, MOST_GROWTH = 150, 0.2, 1.1
DEVICES = ("e1000e", "virtio-net", "nvme")


def _memory() -> int:
    """Of this process and all under it, in KiB, with what they share counted once."""

    def of(pid: str) -> int:
        own = int(re.findall(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[0])
        children = (
            each for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()
        )
        return own + sum(map(of, children))

    return of("self")


def _swept(device: str, *more: str) -> tuple[list[tuple[float, Outcome]], int]:
    """Each trial with its seconds, and the most memory that was held at the end of a play."""
    trials, sizes, real_trial, real_close = list[tuple[float, Outcome]](), list[int](), Branch.trial, Branch.close

    def trial(*arguments: Any) -> Outcome:
        started, outcome = time.monotonic(), real_trial(*arguments)
        trials.append((time.monotonic() - started, outcome))
        return outcome

    def close(branch: Branch) -> None:
        sizes.append(_memory())
        real_close(branch)

    words = [
        "dmagate",
        "run",
        "-j1",
        "-p",
        "strict",
        "-d",
        device,
        "-k",
        "driver.values",
        "--out",
        "dmagate-out/values",
    ]
    with mock.patch.multiple(Branch, trial=trial, close=close), mock.patch.object(sys, "argv", [*words, *more]):
        cli._exit_code()
    return trials, max(sizes)


def main() -> bool:
    met, said = True, []
    for device in DEVICES:
        trials, _ = _swept(device)
        rate, usual = len(trials) / sum(each for each, _ in trials), statistics.median(each for each, _ in trials)
        crash = max((seconds for seconds, outcome in trials if outcome.ending == "stopped"), default=0)
        said.append(
            f"{device}: {len(trials)} forks, {rate:.0f} a second (target: {LEAST_RATE}), median {usual * 1e3:.1f} ms"
        )
        said += [f"{device}: the longest with a crash took {crash:.2f} s (target: {LONGEST_CRASH})"] if crash else []
        met &= rate >= LEAST_RATE and crash <= LONGEST_CRASH
    (few, small), (many, large) = _swept("virtio-net"), _swept("virtio-net", "--repeat", "8")
    said.append(
        f"{small >> 10} MiB for {len(few)} forks, and {large >> 10} MiB for {len(many)} (target: {MOST_GROWTH} times)"
    )
    print("\n".join(said))
    return met and large <= MOST_GROWTH * small


if __name__ == "__main__":
    sys.exit(not main())
