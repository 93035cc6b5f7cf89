"""`make test-slow`: kernels with regressions, a sanitizer build, long streams, repeated runs and fuzzing."""

import json
import re
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import SILENTLY_DEFERRED, mutant
from stack import (
    opened,
    stack,
    survives_disturbances,
    survives_fragmentation_and_unplugging,
    survives_unbinding_with_data_queued,
)
from test_defences import NICS, kunit_passes

from dmagate import BANNED, PERMITTED, Flow, Reader, Sys
from dmagate.bench import rows
from dmagate.builds import linux, nic
from dmagate.cell.guests import GuestCache
from dmagate.host import commands, paths
from dmagate.machine.spec import Limits

pytestmark = pytest.mark.slow

DMA_IOMMU = "drivers/iommu/dma-iommu.c"
REGRESSIONS = {
    "strict-defers": ("strict", "window", *SILENTLY_DEFERRED),
    "writable-source": (
        "deferred",
        "rights",
        DMA_IOMMU,
        "return prot | IOMMU_READ;",
        "return prot | IOMMU_READ | IOMMU_WRITE;",
    ),
    "trusts-external": (
        "untrusted",
        "subpage",
        DMA_IOMMU,
        "return dev_is_pci(dev) && to_pci_dev(dev)->untrusted;",
        "return false;",
    ),
    "ignores-length": (
        "untrusted",
        "subpage",
        DMA_IOMMU,
        "iova_offset(iovad, phys | size)) {",
        "iova_offset(iovad, phys)) {",
    ),
    "passes-through": (
        "as-shipped",
        "unmapped",
        "drivers/iommu/iommu.c",
        "if (IS_ENABLED(CONFIG_IOMMU_DEFAULT_PASSTHROUGH))",
        "if (true)",
    ),
    "copies-stale-in": (
        "shadow",
        "stale",
        "drivers/iommu/dma-shadow.c",
        "if (dir == DMA_FROM_DEVICE || (attrs",
        "if ((attrs",
    ),
}
SCENARIOS = {
    "window": "window.read",
    "unmapped": "unmapped",
    "rights": "rights",
    "subpage": "subpage",
    "stale": "stale",
}


@pytest.mark.parametrize("name", REGRESSIONS)
def test_the_gate_catches_a_one_line_regression(dmagate, reference, tmp_path, name):
    protection, weakness, *change = REGRESSIONS[name]
    ran = dmagate(f"run -p {protection} -d nvme -k {SCENARIOS[weakness]} --kernel", mutant(tmp_path, *change))
    assert ran.exits(1).stdout.splitlines()[0].endswith(f"fails (weakness: {weakness})")


def test_twenty_runs_agree_also_on_a_busy_host(dmagate, reference):
    words, seen, hogs = ("run -d e1000e,virtio-net -p off,deferred,strict,untrusted -k", "rewrite or neighbour"), [], []
    try:
        for number in range(20):
            if number == 10:
                hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(commands.cores())]
            seen.append(dmagate(*words).exits(0).verdicts)
    finally:
        for hog in hogs:
            hog.kill()
    assert seen == seen[:1] * 20


@pytest.mark.parametrize("mtu", [1500, 9000])
@pytest.mark.parametrize("device", NICS)
def test_a_gigabyte_each_way(reference, device, mtu):
    with stack(reference, "damn", device, mtu) as net:
        net.stream("in", 1024)
        net.stream("out", 1024)


@pytest.mark.parametrize("device", NICS)
def test_streams_survive_fragmentation_and_unplugging(reference, device):
    with stack(reference, "damn", device) as net:
        survives_fragmentation_and_unplugging(net, 8)


@pytest.fixture(scope="module", params=linux.Reference)
def sanitized(reference, request):
    return replace(opened(reference, flavour="debug", reference=request.param), limits=Limits(600, 120))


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
@pytest.mark.parametrize("which", linux.Reference)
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


@pytest.mark.parametrize("parser", ["RINGS", "COMMANDS"])
def test_libfuzzer_finds_nothing_in_the_standalone_nic(tmp_path, parser):
    sources = [file for file in nic.SOURCE.glob("*.c") if file.name not in ("main.c", "pci.c")]
    libraries = subprocess.check_output(["pkg-config", "--cflags", "--libs", "glib-2.0", "json-c"], text=True).split()
    flags = ["-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", f"-DFUZZ_{parser}"]
    entry = Path(__file__).with_name("fuzz_nic.c")
    subprocess.run(["clang", *flags, "-I", nic.SOURCE, entry, *sources, *libraries], cwd=tmp_path, check=True)

    (tmp_path / "corpus").mkdir()
    known = {"device": "d", "address": 16}
    seeds = {"read": known | {"length": 9}, "write": known | {"data": "AAAA"}, "ledger": {"device": "d", "since": 0}}
    seeds |= {"race": known | {"data": "AA==", "period": 0}, "race-end": {"device": "d"}}
    seeds["register"] = {"device": "d", "bar": 4, "offset": 24, "size": 2, "value": 2}
    for name, arguments in seeds.items():
        (tmp_path / "corpus" / name).write_text(json.dumps({"execute": f"adversary-{name}", "arguments": arguments}))
    (tmp_path / "corpus/empty").write_bytes(bytes(300))
    runs = 1_000_000
    fuzz = ["./a.out", "corpus", "-seed=1", f"-runs={runs}", "-max_len=1024", "-close_fd_mask=2", "-timeout=60"]
    log = subprocess.run(fuzz, cwd=tmp_path, capture_output=True, errors="replace").stderr
    print(log[-3000:])
    assert f"Done {runs} runs" in log


def test_the_whole_bench_repeats_its_baseline(dmagate, reference):
    ran = dmagate("bench --baseline", paths.ROOT / "results/bench.json").exits(0)
    assert {row.key for row in rows.load(ran.out).rows} == {row.key for row in rows.load(paths.ROOT / "results").rows}
