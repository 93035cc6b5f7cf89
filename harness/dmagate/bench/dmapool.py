"""The kernel's own DMAPOOL_TEST, with inline and with out-of-line metadata."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from dmagate.bench.boot import Measured
from dmagate.bench.rows import Kind, Row
from dmagate.builds import initramfs
from dmagate.cell.guests import GuestCache
from dmagate.cell.work import Setup
from dmagate.errors import Inconclusive

PROTECTIONS = ("strict", "hardened")
MODULE = "dmapool_test.ko"
SIZES, ROUNDS = 6, 100  # of mm/dmapool_test.c
# The guest's clock then advances one nanosecond for each instruction, so a time is a count.
COUNTING = ("-icount", "shift=0,sleep=off")
GROWTH_TEST = "kunit.enable=1 kunit.filter_glob=dmapool.pools_grow_large"


def _log(setup: Setup, protection: str, append: str, *, counting: bool) -> str:
    spec = setup.spec(protection, "virtio-net", "intel", f"{GROWTH_TEST * counting} {append}")
    spec, guests = (
        replace(spec, qemu_arguments=COUNTING * counting, limits=replace(spec.limits, boot=300)),
        GuestCache(),
    )
    try:
        guest = guests.protected_guest(spec)
        log = guest.agent.shell(f"insmod /{MODULE}; dmesg | grep blocks:", limit=600)
        if reports := guest.machine.console.reports:
            raise Inconclusive(f"the kernel reported a bug: {reports[0]}")
        return log
    finally:
        guests.discard()


def _rows(protection: str, log: str, *, counting: bool) -> Iterator[Row]:
    def row(workload: str, nanoseconds: float, pairs: int) -> Row:
        kind: Kind = "counted" if counting else "timed"
        metric, unit = ("instructions", "instructions") if counting else ("emulated_time", "ns")
        where: dict[str, Any] = {"workload": workload, "protection": protection, "device": "none"}
        return Row(**where, metric=metric, value=round(nanoseconds / pairs, 2), unit=f"{unit}/(alloc+free)", kind=kind)

    found = re.findall(r"size:(\d+) +align:\d+ +blocks:(\d+) +time:(\d+)", log)
    if len(found) != SIZES:
        raise Inconclusive(f"DMAPOOL_TEST reported {len(found)} sizes, not {SIZES}")
    for size, blocks, microseconds in found:
        yield row(f"dmapool.{size}", 1000 * int(microseconds), ROUNDS * int(blocks))
    for blocks, nanoseconds in re.findall(r"blocks:(\d+) ns:(\d+)", log):
        yield row(f"dmapool-growth.{blocks}", int(nanoseconds), int(blocks))


def measure_one(setup: Setup, protection: str, append: str = "", *, counting: bool) -> Measured:
    if not _module(setup).exists():
        return Measured(skipped=["dmapool: only the reference kernel comes with the test"])
    equipped = replace(setup, initramfs=initramfs.build(setup.kernel.guest_files | {MODULE: _module(setup)}))
    try:
        return Measured(
            list(_rows(protection, _log(equipped, protection, append, counting=counting), counting=counting))
        )
    except Inconclusive as error:
        return Measured(problem=f"dmapool under {protection}: {error}")


def _module(setup: Setup) -> Path:
    return setup.kernel.image.with_name(MODULE)


def tasks(setup: Setup, protections: Sequence[str], append: str) -> Iterator[Callable[[], Measured]]:
    for counting, protection in product((True, False), PROTECTIONS):
        if protection in protections:
            yield partial(measure_one, setup, protection, append, counting=counting)
