"""Debian's kernels from 6.1 to the newest, against their recorded verdicts."""

import functools
import re

import pytest
import verdicts
from expected import assert_as_recorded, lacking, outcomes
from guests import test_monitor
from guests.test_kernel_versions import newest
from helpers import DEBIAN, Dmagate, as_options, debian_kernel, debian_package

from dmagate.bench import rows
from dmagate.guest import symbols
from dmagate.host import commands, paths
from slow.debian_series import LEAKING, SERIES, cells, on

borrow, borrowing = test_monitor.borrow, test_monitor.borrowing


@pytest.fixture(scope="module")
def whole(reference, tmp_path_factory):
    @functools.cache
    def once(series):
        return Dmagate(tmp_path_factory.mktemp(f"whole-{series}-"))("run", *cells(series), *on(series))

    return once


@pytest.mark.parametrize("series", LEAKING)
def test_nvme_leaks_from_linux_7_on(command, reference, series):
    ran = command("run -p strict -d nvme -k reach.idle", *on(series))
    assert ran.cell["verdict"] == "exposed" and "nvme-pci-unmap-all" in ran.stdout


@pytest.mark.parametrize("series", SERIES)
def test_the_whole_matrix_has_the_recorded_verdicts(whole, series):
    """From Linux 7 on, virtio-net keeps its receive pages mapped. 6.1 does not clear all of a bounce buffer."""
    ran = whole(series)
    assert lacking(ran) == {}
    assert_as_recorded(ran)
    ran.exits(0 if series == "6.12" else 1)


def test_the_life_cycle_suspends_each_driver(whole):
    ran = {name for unit in whole("6.12").results["coverage"].values() for name in unit["functions"]["ran"]}
    assert {"e1000e_pm_suspend", "virtnet_freeze", "nvme_suspend"} <= ran


def test_linux_6_1_copies_the_file_that_it_sends_over_udp(whole):
    cell = whole("6.1").cells["rights.sendfile.strict.e1000e.intel"]
    assert cell["verdict"] == "n/a"
    assert "sendfile over UDP copies" in cell["reason"]


def test_linux_6_1_is_judged_although_its_bounce_buffers_lose_nvmes_offsets(whole):
    cell = whole("6.1").cells["sweep.rights.untrusted.nvme.intel"]
    assert "lose the offset" in cell["variants"]["real-io"]["reason"]


@pytest.mark.parametrize("series", SERIES)
def test_bench_and_audit(dmagate, reference, series):
    parts = on(series)
    found = {row.key: row.value for row in rows.load(dmagate("bench tcp-rx nvme -p strict", *parts).exits(0).out).rows}
    assert found["nvme.4096", "nvme", "unmaps_per_request", "strict"] == pytest.approx(1, abs=0.02)
    assert "dma_pool_free" in dmagate("audit -p strict", *parts).exits(0).stdout


@pytest.mark.parametrize("borrowing", ["6.1"], indirect=True)
def test_the_monitor_sees_each_way_to_free_memory(borrow):
    test_monitor.sees_each_way_to_free_memory(borrow)


def test_5_10_is_refused(dmagate):
    ran = dmagate("run --kernel", debian_package(r"linux-image-5\.10\.0-[0-9]+-amd64", "bullseye"))
    assert "The oldest version that is known to work is 6.1" in ran.exits(2).stderr


def test_preempt_rt_has_the_verdicts_of_the_usual_kernel(dmagate, reference):
    ran = dmagate("run -p deferred,strict", *cells("newest"), *as_options(*debian_kernel("newest", flavour="rt-amd64")))
    assert lacking(ran) == {}
    assert_as_recorded(ran, series=verdicts.series_of(ran.results["kernel"]["release"]).replace("-rt", ""))


def test_nvme_corrupts_the_pool_of_an_unmodified_kernel(command, reference):
    ran = command("run -p untrusted -d nvme -k", "pool and not sweep", "--kernel", debian_package(DEBIAN["6.12"]))
    assert lacking(ran.exits(0)) == {}
    assert [cell["variants"]["prp-pool"]["verdict"] for cell in ran.cells.values()] == ["exposed"] * 3


def test_lockdown_changes_no_verdict_and_doctor_agrees(dmagate, whole):
    given = "--append", "lockdown=integrity", *on("6.12")
    assert "ok      the canary module" in dmagate("doctor", *given).exits(0).stdout
    locked = outcomes(dmagate("run -p deferred,strict", *cells("6.12"), *given).exits(0))
    assert locked == {key: verdict for key, verdict in outcomes(whole("6.12")).items() if key in locked}
    assert {"exposed", "blocked"} <= set(locked.values())


def test_headers_are_accepted(command, reference):
    parts = as_options(*debian_kernel("6.12", headers=True))
    assert command("run -p as-shipped -d virtio-net -k pool.handle", *parts).exits(0).cell["verdict"] == "exposed"


@pytest.mark.parametrize("series", SERIES)
def test_the_canary_modules_constants_are_the_kernels(series, tmp_path):
    """A guest confirms the flags for memory, and cannot tell the attributes."""
    [package] = (each for each in debian_kernel(series, headers=True) if "-common_" in each.name)
    commands.output(["dpkg-deb", "-x", package, tmp_path])
    theirs = next(tmp_path.glob("usr/src/*/include/linux/dma-mapping.h")).read_text()
    bits = {name: 1 << int(bit) for name, bit in re.findall(r"#define (DMA_ATTR_\w+)\s+\(1UL << (\d+)\)", theirs)}
    ours = re.findall(r"#define (DMA_ATTR_\w+)\s+(\w+)", (paths.GUEST_KERNEL / "canary/canary.h").read_text())
    assert ours and all(({"DMA_ATTR_MMIO": 1 << 10} | bits)[name] == int(value, 16) for name, value in ours)


def test_the_newest_keeps_virtio_nets_pages_mapped(command, reference):
    words = "run -p strict -d virtio-net --repeat 2 -k", "firewall.rewrite or pool.handle or subpage.shinfo"
    ran = command(*words, *as_options(*newest())).exits(1)
    assert list(ran.verdicts.values()) == ["exposed"] * 3
    assert "The driver keeps its receive pages mapped" in ran.stdout
    assert list(ran.results["sources"]) == ["qemu"]
    command("compare", ran.out, ran.out).exits(0)


def test_a_later_function_stands_in_for_a_stop_point(command, reference, inject):
    hidden = set()

    def is_entry(real, label):
        if label in ("vring_interrupt", "ip_output", "ip6_output"):
            hidden.add(label)
        return real(label) and label not in hidden

    inject(symbols, "is_entry", is_entry)
    ran = command("run -p off -d virtio-net --repeat 2 -k", "rights.transmit or firewall.forward").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2
    assert len(hidden) == 3
