"""The reference kernel under KASAN, lockdep, failing allocations and KCSAN."""

import re
import socket
from dataclasses import replace

import pytest
from guests.test_defences import kunit_passes
from stack import (
    opened,
    stack,
    survives_disturbances,
    survives_fragmentation_and_unplugging,
    survives_unbinding_with_data_queued,
)

from dmagate import BANNED, PERMITTED, Flow, Reader, Sys
from dmagate.builds import linux
from dmagate.cell.guests import GuestCache
from dmagate.machine.spec import Limits
from slow.test_streams import NICS


@pytest.fixture(scope="module")
def which():
    return linux.Reference.LTS


@pytest.fixture(scope="module")
def sanitized(reference, which):
    return replace(opened(reference, flavour="debug", reference=which), limits=Limits(600, 120))


def failing(percent, which="echo 0 >fail_page_alloc/min-order; echo 0 >failslab/cache-filter"):
    return f"""
        [ -d /sys/kernel/debug/failslab ] || mount -t debugfs none /sys/kernel/debug
        cd /sys/kernel/debug
        {which}
        for kind in failslab fail_page_alloc; do
            echo 0 >$kind/verbose; echo -1 >$kind/times; echo {percent} >$kind/probability
        done"""


# DMA_API_DEBUG turns itself off when it gets no radix tree node, and a slab can always fall back to single pages.
SPARING_DMA_DEBUG = """
    echo 1 >fail_page_alloc/min-order
    echo 1 >failslab/cache-filter
    for cache in /sys/kernel/slab/*; do echo 1 >$cache/failslab; done
    echo 0 >/sys/kernel/slab/radix_tree_node/failslab"""


def streams_after(net, script):
    net.shell(script)
    for way in ("in", "out"):
        net.stream(way, 4, "echo 2 >/proc/sys/vm/drop_caches; sleep 1")


def test_sanitized_kunit(sanitized):
    kunit_passes(sanitized)


@pytest.mark.parametrize(("device", "mtu"), [("e1000e", 9000), ("virtio-net", 1500)])
def test_sanitized_streams(sanitized, device, mtu):
    with stack(sanitized, "hardened", device, mtu) as net:
        survives_disturbances(net, 4)
        survives_fragmentation_and_unplugging(net, 4)
        survives_unbinding_with_data_queued(net)
        streams_after(net, failing(2, SPARING_DMA_DEBUG))
        assert net.shell("dmesg | grep DMA-API | grep -v -e preallocated -e enabled -e 'pool has grown' || true") == ""
        streams_after(net, failing(2))


# KCSAN has much to say of the rest of Linux, so it reports only a race that one of these functions has a part in.
WATCHING_OURS = """
    [ -e /sys/kernel/debug/kcsan ] || mount -t debugfs none /sys/kernel/debug
    cd /sys/kernel/debug
    echo whitelist >kcsan
    ours='damn|shadow|arena|^(chunk|carver|magazine|depot|slot|pool|dma_pool|charge)_|seal|^complete_(head|frag|skb)'
    for name in $(awk -v ours="$ours" '$2 ~ /[tT]/ && $3 ~ ours { print $3 }' /proc/kallsyms); do
        echo "!$name" >kcsan
    done
    echo on >kcsan"""


@pytest.mark.parametrize("device", NICS)
def test_kcsan_finds_no_race_on_two_cpus(reference, which, device):
    with stack(opened(reference, flavour="races", reference=which), "hardened", device) as net:
        net.shell(WATCHING_OURS)
        survives_disturbances(net, 4)
        survives_fragmentation_and_unplugging(net, 4)
        survives_unbinding_with_data_queued(net)
        state = net.shell("cat /sys/kernel/debug/kcsan")
        assert "damn_reclaim" in state
        assert re.search(r"^setup_watchpoints: [1-9]", state, re.M)


def test_sanitized_allocation_failures_let_no_banned_packet_through(sanitized):
    guests = GuestCache()
    try:
        guest, _ = guests.guest(sanitized.spec("damn", "e1000e", "intel"))
        reader = guest.net.reader(Reader, Flow(size=1400))
        guest.agent.shell(failing(40))
        for _ in range(40):
            for word in [BANNED] * 15 + [PERMITTED]:
                reader.link.deliver(reader.carrying(word).frame)
            guest.agent.shell("sleep 0.05")
        guest.agent.shell(failing(0))
        words = []
        while (
            guest.agent.call(Sys.RECVFROM, reader.fd, guest.inbox, 2000, socket.MSG_DONTWAIT, 0, 0, may_fail=True) > 0
        ):
            words.append(reader.word_at(guest.inbox, 1400))
        assert set(words) == {PERMITTED}
        assert guest.machine.console.reports == []
    finally:
        guests.discard()
