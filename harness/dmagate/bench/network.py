"""The network workloads of section 6 of the DAMN paper."""

from collections.abc import Iterator
from contextlib import contextmanager

from dmagate.architectures.pages import page_size
from dmagate.bench.pair import MEGABYTE, QUIETLY, Pair, listening
from dmagate.cell.plan import STRING_MATCH_OPTIONS
from dmagate.machine.spec import DUT
from dmagate.traffic import frames

WARM_UP, SAMPLE = MEGABYTE / 2, 2 * MEGABYTE
WAYS = {"tcp-rx": ["rx"], "tcp-tx": ["tx"], "tcp-both": ["rx", "tx"]}
INSPECTED = (64, 1024, 16384, 65535)  # bytes from the start of each packet, after GRO
VALUE_SIZE = 512 << 10
EXPOSURE_STEPS, STREAMS = (2, 4, 6, 8), (1, 2, 4)


def measure(pair: Pair, workload: str) -> None:
    pair.warm_up(WARM_UP)
    pair.meter.measure(workload, pair.turn, SAMPLE * (1 if pair.link.mtu == 1500 else 2))
    pair.meter.note_dma_memory(workload)


def tcp(pair: Pair, name: str, mtu: int = 1500, cpus: int = 1, suffix: str = "") -> None:
    pair.use_cpus(cpus)
    pair.link.set_mtu(mtu)
    ways = WAYS[name] * (cpus // len(WAYS[name]) or 1)
    with pair.streams(ways, cpus):
        measure(pair, name + (f".mtu{mtu}" if mtu != 1500 else "") + (f".{cpus}cpus" if cpus > 1 else "") + suffix)


def netfilter(pair: Pair) -> None:
    """Boyer-Moore with a long pattern skips most bytes, so it is nearly as cheap as the paper's XOR."""
    pair.meter.require("netfilter", *STRING_MATCH_OPTIONS)
    with pair.streams(["rx"]):
        pair.warm_up(WARM_UP)
        for size in INSPECTED:
            rule = f"INPUT -m string --algo bm --to {size} --string {'x' * 60} -j DROP"
            pair.guest.agent.shell(f"exec xtables-nft-multi iptables -A {rule}")
            pair.meter.measure(f"netfilter.{size}", pair.turn, SAMPLE / 2)
            pair.guest.agent.shell("exec nft flush ruleset")


@contextmanager
def memcached_running(pair: Pair) -> Iterator[None]:
    """As many GETs as SETs."""
    pair.meter.require("memcached", "EVENTFD")
    with pair.running("memcached", "sh.loop", "memccp", "memccat"):
        quiet = "no_lru_maintainer,no_lru_crawler,no_slab_reassign"
        pair.guest.agent.shell(f"memcached -u root -t 1 -l 0.0.0.0 -o {quiet} {QUIETLY}\n{listening(11211)}")
        server = f"--servers={frames.host(4, DUT.number, 1)}"
        pair.peer.agent.write_file(
            "/sh.loop", f"#!/bin/sh\nwhile memccp {server} /value && memccat {server} value; do :; done"
        )
        pair.peer.agent.shell(f"head -c {VALUE_SIZE} /dev/zero >/value; chmod +x /sh.loop; /sh.loop {QUIETLY}")
        pair.warm_up(3 * MEGABYTE)  # until it has all the pages that it needs
        yield


def memcached(pair: Pair) -> None:
    with memcached_running(pair):
        measure(pair, "memcached")


def exposure(pair: Pair) -> None:
    """Pages that have ever held the NIC's buffers, while a second job takes and frees memory as a compiler would."""
    with pair.streams(WAYS["tcp-both"]):
        for megabytes in range(1, EXPOSURE_STEPS[-1] + 1):
            pair.guest.agent.shell(
                f"head -c {MEGABYTE} /dev/zero | tee /tmp/{megabytes}.o >/tmp/{megabytes}.s; rm /tmp/*.s"
            )
            pair.warm_up(MEGABYTE)
            if megabytes in EXPOSURE_STEPS:
                pages = pair.guest.device.pages_touched()
                pair.meter.note(f"exposure.{megabytes}", "pages_ever_used", pages, "pages", "timed")
    pair.guest.agent.shell("rm /tmp/*.o")


def memory(pair: Pair) -> None:
    for number in STREAMS:
        with pair.streams(WAYS["tcp-both"] * number):
            pair.warm_up(MEGABYTE * number)
            # Pages on the CPUs' lists are free too, though meminfo has them as used.
            script = "/ managed /{n+=$2} /pages free/{n-=$3} / count:/{n-=$2} END{print n}"
            pages = pair.guest.agent.shell(f"exec awk '{script}' /proc/zoneinfo")
            pair.meter.note(f"memory.{2 * number}", "memory_used", int(pages) * page_size(), "bytes")
