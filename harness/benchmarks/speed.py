"""Holds the harness's speed and memory against their targets, and exits 1 if one is missed.

Name parts to run only those: cells, stopping, additions, standalone, audit, report.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from waits import bare_boot

from dmagate.audit import watch, workload
from dmagate.builds import nic
from dmagate.cell.guests import GuestCache
from dmagate.cli.common import prepare
from dmagate.guest.disk import Disk
from dmagate.results import store
from dmagate.results.model import Results
from dmagate.scenarios.guest import Guest

ONE_CELL = ("-p", "strict", "-d", "e1000e", "-k", "firewall.rewrite")
ONE_SWEEP = ("-p", "strict", "-d", "nvme", "-k", "sweep.unmapped")
# With one job the cells run in the process that is measured.
REPORT_MEMORY = """
import atexit, resource
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
from dmagate.cli import main
main()
"""
# Prints when the guest's QEMU starts, and how long it has computed when it ends.
WATCH_QEMU = """
import os, sys, time
from dmagate.machine.process import Process
start, close = Process.__init__, Process.close
def started(*arguments):
    print("started", time.monotonic(), file=sys.__stdout__)
    start(*arguments)
def closed(process):
    before = sum(os.times()[2:4])
    close(process)
    print("computed", sum(os.times()[2:4]) - before, file=sys.__stdout__)
Process.__init__, Process.close = started, closed
"""


def _printed(prelude: str, verb: str, out: Path, *arguments: str) -> str:
    command = [sys.executable, "-c", prelude + REPORT_MEMORY, verb, "--out", str(out), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def run(out: Path, *arguments: str, verb: str = "run", prelude: str = "") -> tuple[float, float]:
    """Returns seconds, and the harness's peak megabytes."""
    started = time.monotonic()
    printed = _printed(prelude, verb, out, *arguments)
    return time.monotonic() - started, int(printed.split()[-1]) / 1024


def one_cell(out: Path) -> tuple[float, float, float]:
    """Seconds in all, until QEMU starts, and of QEMU's CPU time."""
    began = time.monotonic()
    printed = _printed(WATCH_QEMU, "run", out, *ONE_CELL)
    whole, found = time.monotonic() - began, dict(re.findall(r"^(started|computed) (\S+)$", printed, re.M))
    return whole, float(found["started"]) - began, float(found["computed"])


def cells(out: Path) -> bool:
    run(out, *ONE_CELL)  # builds, and caches the witness
    rounds = [(bare_boot().wall, *one_cell(out)) for _ in range(9)]
    boot, one, before, computed = map(statistics.median, zip(*rounds, strict=True))
    print(f"bare boot {boot:.2f} s, one cell {one:.2f} s: {one / boot:.2f} times (target: 3)")
    print(
        f"of the cell's time, {before:.2f} s pass before QEMU starts, which computes for {computed:.2f} s", flush=True
    )

    usual, tenfold = (run(out, *ONE_CELL, "--repeat", trials)[1] for trials in ("10", "100"))
    print(f"peak memory of a job: {usual:.0f} MB, at ten times the trials {tenfold:.0f} MB (target: 300)", flush=True)

    matrix, count = run(out)[0], len(store.load(out).cells)
    print(f"default matrix, {count} cells: {matrix:.0f} s (target: {count * one / 8:.0f} s)", flush=True)
    return one <= 3 * boot and tenfold < 300 and matrix <= count * one / 8


def stopping(out: Path) -> bool:
    """SIGTERM, at several moments of the default matrix."""
    delays = []
    for moment in (1, 2, 4, 15, 40):
        command = [sys.executable, "-m", "dmagate", "run", "--out", str(out)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            time.sleep(moment)
            process.terminate()
            sent = time.monotonic()
        delays.append(time.monotonic() - sent)
    print(f"SIGTERM ends a run in {min(delays):.2f} to {max(delays):.2f} s (target: 2)", flush=True)
    return max(delays) <= 2


def additions(out: Path) -> bool:
    """What the checks of rules add. The two runs share a host's slow spells, side by side."""
    with ThreadPoolExecutor(2) as pool:
        runs = (
            pool.submit(run, out / "whole", "-j1"),
            pool.submit(run, out / "unruled", "-j1", "-k", "not (sweep. or reach.)"),
        )
    whole, without = (each.result()[0] for each in runs)
    print(f"default matrix with one job: {whole:.0f} s")
    print(f"without the checks of rules {without:.0f} s: {whole / without:.2f} times (target: 1.4)", flush=True)
    usual, tenfold = (run(out, *ONE_SWEEP, "--repeat", batches)[1] for batches in ("4", "40"))
    print(f"peak memory of a sweep: {usual:.0f} MB, at ten times the loans {tenfold:.0f} MB (target: 1.1 times)")
    return whole <= 1.4 * without and tenfold <= 1.1 * usual


def standalone(out: Path) -> bool:
    nic.build()
    inside, outside = (run(out, "-d", device)[0] for device in ("virtio-net", "vfio-user"))
    print(
        f"matrix of virtio-net {inside:.0f} s, of vfio-user {outside:.0f} s: {outside / inside:.2f} times (target: 2)"
    )
    return outside <= 2 * inside


def _workload_times(guest: Guest) -> tuple[float, float]:
    """Seconds for the audit's own workload, and then for one in which the guest never waits for the harness."""
    started = time.monotonic()
    workload.exercise(guest)
    own = time.monotonic() - started
    guest.driver.bind()
    started = time.monotonic()
    if isinstance(guest.driver, Disk):
        guest.agent.shell(f"dd if=/dev/{guest.driver.hollow_name} of=/dev/null bs=4k count=4000 iflag=direct", 600)
    else:
        with guest.net.buffers_replaced(8000):
            pass
    return own, time.monotonic() - started


def audit(out: Path) -> bool:
    met = True
    for device in ("e1000e", "virtio-net", "nvme"):
        spec, guests = prepare(None).spec("deferred", device, "intel"), GuestCache()
        (guest := guests.protected_guest(spec)).driver.unbind()
        plain = _workload_times(guest)
        with watch.watched(guests, spec) as (guest, _, _):
            own, bulk = (slow / quick for slow, quick in zip(_workload_times(guest), plain, strict=True))
        guests.discard()
        whole = run(out, "-p", "deferred", "-d", device, verb="audit")[0]
        print(f"audit of {device}: {whole:.0f} s (target: 60); the plugin slows its workload {own:.1f} times", end="")
        print(f" and bulk I/O {bulk:.1f} times (target: 5)", flush=True)
        met &= max(own, bulk) <= 5 and whole <= 60
    return met


def tenfold(source: Path, out: Path) -> int:
    """Write the results as if each device had nine twins. Returns the number of cells."""
    results = store.load(source)
    devices = "|".join({re.escape(cell.device) for cell in results.cells})
    text = results.model_dump_json()
    twins = (re.sub(rf'(?<=[."])({devices})(?=[."])', rf"\1-{number}", text) for number in range(1, 10))
    parts = [results, *map(Results.model_validate_json, twins)]
    assert results.plan and results.terms
    plan = results.plan.model_copy(update={"cells": [cell.id for part in parts for cell in part.cells]})
    waivers = {repr(each): each for part in parts if part.terms for each in part.terms.waivers}
    results.terms.waivers = list(waivers.values())
    store.save(store.merge([(source, part.model_copy(update={"plan": plan})) for part in parts]), out)
    return len(plan.cells)


def report(out: Path) -> bool:
    if not (out / "default").exists():
        run(out / "default")
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
        count = pool.submit(tenfold, out / "default", folder := out / "tenfold").result()
    rounds = [run(folder, str(folder), verb="report") for _ in range(3)]
    seconds, megabytes = map(statistics.median, zip(*rounds, strict=True))
    summary = (folder / "summary.md").stat().st_size / 1024
    print(f"report on {count} cells: {seconds:.1f} s (target: 5), {megabytes:.0f} MB (target: 250)", end="")
    print(f"; summary.md has {summary:.0f} KiB (target: 100)", flush=True)
    return seconds <= 5 and megabytes <= 250 and summary <= 100


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cells, stopping, additions, standalone, audit, report)}
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [parts[name](Path(folder)) for name in sys.argv[1:] or parts]
    sys.exit(not all(outcomes))
