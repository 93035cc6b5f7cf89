"""Debian's unmodified kernels, from the oldest that is refused to the newest."""

import subprocess
import sys

import pytest
from helpers import as_options, debian_kernel, debian_package
from stack import attacked

from dmagate import Flow
from dmagate.bench import rows
from dmagate.builds import toolchain
from dmagate.cli.common import prepare
from dmagate.guest.symbols import Symbols
from dmagate.host import paths
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES

SERIES = ("6.1", "6.12", "7.2", "newest")


def unjudged(ran):
    assert ran.code in (0, 1), ran.stdout[-3000:] + ran.stderr[-3000:]
    return {
        f"{name} {variant}": outcome["reason"]
        for name, cell in ran.cells.items()
        for variant, outcome in (cell["variants"] | {"": cell}).items()
        if outcome["verdict"] == "inconclusive"
    }


@pytest.fixture(scope="module")
def newest(reference):
    return debian_kernel("newest", headers=True)


def test_the_newest_keeps_virtio_nets_pages_mapped(dmagate, newest):
    words = "run -j1 -p strict -d virtio-net -k", "firewall.rewrite or pool.handle or subpage.shinfo"
    ran = dmagate(*words, *as_options(*newest)).exits(1)
    assert list(ran.verdicts.values()) == ["exposed"] * 3
    assert "The driver keeps its receive pages mapped" in ran.stdout
    assert list(ran.results["sources"]) == ["qemu"]
    dmagate("compare", ran.out, ran.out).exits(0)


def test_the_newest_without_its_headers(dmagate, newest):
    opened = kernel.from_parts(newest, ALL_MODULES)
    assert opened.layouts["sk_buff"]["data"] == opened.layouts["sk_buff"]["head"] + 8
    image, _, config, *_ = newest
    words = "run -j1 -p deferred -d nvme -k", "pool.handle", *as_options(image, config, opened.modules)
    variants = dmagate(*words).exits(0).cell["variants"]
    assert variants["prp-pool"]["verdict"] == "exposed"
    assert "no headers" in variants["canary-pool"]["reason"]


@pytest.mark.slow
def test_linux_6_1_outlives_a_fault_behind_amd(dmagate, reference):
    ran = dmagate("run -j1 -p deferred -d e1000e --iommu amd -k memory.unmapped --kernel", *debian_kernel("6.1"))
    assert ran.exits(0).cell["verdict"] == "blocked"


@pytest.mark.slow
def test_linux_6_1_copies_the_file_that_it_sends_over_udp(dmagate, reference):
    ran = dmagate("run -p strict -d e1000e -k rights.sendfile --kernel", *debian_kernel("6.1"))
    assert ran.cell["verdict"] == "n/a"
    assert "sendfile over UDP copies" in ran.cell["reason"]


@pytest.mark.slow
def test_linux_6_1_is_judged_although_its_bounce_buffers_lose_nvmes_offsets(dmagate, reference):
    ran = dmagate("run -p untrusted -d nvme -k", "sweep or reach", *as_options(*debian_kernel("6.1", headers=True)))
    assert unjudged(ran) == {}
    assert "lose the offset" in ran.cells["sweep.rights.untrusted.nvme.intel"]["variants"]["real-io"]["reason"]


def test_a_later_function_stands_in_for_a_stop_point(dmagate, reference):
    hidden = """from dmagate.guest import symbols
symbols.is_entry = lambda label: label not in ("vring_interrupt", "ip_output", "ip6_output") and "." not in label"""
    ran = dmagate("run -j1 -p off -d virtio-net --repeat 2 -k", "rights.transmit or firewall.forward", sabotage=hidden)
    assert unjudged(ran) == {}
    assert list(ran.verdicts.values()) == ["exposed"] * 2


def test_a_function_is_found_under_any_suffix_and_its_pieces_are_not():
    labels = ("a_map.cold", "a_map.llvm.12", "a_map.part.0", "a_map.constprop.0.isra.0", "b_map", "__pfx_a_map")
    symbols = Symbols("".join(f"{number:016x} t {label}\n" for number, label in enumerate(labels, 1)))
    assert symbols.entries("gone", "a_map", "b_map") == [2, 4]
    assert symbols.entries("gone") == []


def test_the_table_of_verdicts_is_that_of_the_committed_results():
    page = subprocess.check_output([sys.executable, paths.ROOT / "harness/tools/kernels_page.py"], text=True)
    assert page == (paths.ROOT / "docs/kernel-verdicts.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("headers", [False, True])
@pytest.mark.parametrize("series", SERIES)
def test_the_whole_matrix_is_judged(dmagate, reference, series, headers):
    assert unjudged(dmagate("run", *as_options(*debian_kernel(series, headers=headers)))) == {}


@pytest.mark.slow
@pytest.mark.parametrize("series", SERIES)
def test_every_iommu_gives_verdicts(dmagate, reference, series):
    """The devices take turns, so that over the series each meets each IOMMU."""
    for place, iommu in enumerate(("intel-fs", "amd", "viommu"), SERIES.index(series)):
        device = ("e1000e", "virtio-net", "nvme")[place % 3]
        ran = dmagate(f"run -p deferred,strict -d {device} --iommu {iommu}", *as_options(*debian_kernel(series)))
        if (series, iommu) == ("6.1", "viommu"):
            assert "lacks CONFIG_VIRTIO_IOMMU" in ran.cells[f"memory.unmapped.strict.{device}.viommu"]["reason"]
            continue
        assert unjudged(ran) == {}
        assert {"exposed", "blocked"} <= set(ran.verdicts.values())


@pytest.mark.slow
def test_stop_points_are_reached_ten_times_in_a_row(dmagate, newest):
    for _ in range(10):
        assert unjudged(dmagate("run -p strict", *as_options(*newest))) == {}


@pytest.mark.slow
def test_a_driver_that_still_polls_does_not_take_a_frame_before_the_stop(newest):
    """Each control follows a packet that has just been forwarded. Without a wait, about one in 1400 comes too late."""
    with attacked(prepare(newest).spec("off", "e1000e", "none")) as guest:
        router = guest.net.router(Flow("tcp", 6, 40))
        assert all(router.aim_control().seen for _ in range(5000))


@pytest.mark.slow
@pytest.mark.parametrize("series", SERIES)
def test_bench_and_audit(dmagate, reference, series):
    parts = as_options(*debian_kernel(series, headers=True))
    found = {row.key: row.value for row in rows.load(dmagate("bench tcp-rx nvme -p strict", *parts).exits(0).out).rows}
    assert found["nvme.4096", "nvme", "unmaps_per_request", "strict"] == pytest.approx(1, abs=0.02)
    assert "dma_pool_free" in dmagate("audit -p strict", *parts).exits(0).stdout


@pytest.mark.slow
def test_preempt_rt(dmagate, reference):
    assert unjudged(dmagate("run -p deferred,strict", *as_options(*debian_kernel("newest", flavour="rt-amd64")))) == {}


@pytest.mark.slow
def test_5_10_is_refused(dmagate):
    ran = dmagate("run --kernel", debian_package(r"linux-image-5\.10\.0-[0-9]+-amd64", "bullseye"))
    assert "The oldest version that is known to work is 6.1" in ran.exits(2).stderr


@pytest.mark.slow
def test_a_fetched_clang_needs_no_library_of_the_hosts(tmp_path):
    tools = toolchain.fetch("clang", 19)
    script = "echo 'int one;' | clang-19 -flto=thin -xc -c - -o a.o && ld.lld-19 -r a.o -o b.o && llvm-nm-19 b.o"
    assert "one" in subprocess.check_output(script, shell=True, cwd=tmp_path, env={"PATH": tools.path[0]}, text=True)
    loaded = subprocess.check_output([f"{tools.path[0]}/clang-19"], env={"LD_TRACE_LOADED_OBJECTS": "1"}, text=True)
    assert all(str(tools.root) in line for line in loaded.splitlines() if "vdso" not in line), loaded
