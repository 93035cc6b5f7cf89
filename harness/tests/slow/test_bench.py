"""The whole bench against results/bench.json, and what it has to show of each protection."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import slow_maps
from guests.test_bench import figures
from helpers import Dmagate
from quick.test_bench import BASELINE
from quick.test_model import RECORDED

from dmagate.bench import boot, disk, dmapool, experiments, hardware, plan, rows
from dmagate.builds import linux
from dmagate.builds.tree import build_tree
from dmagate.host import cache
from dmagate.kernels import kernel
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES
from mutants import planting


@pytest.fixture(scope="module")
def whole(reference, tmp_path_factory):
    return Dmagate(tmp_path_factory.mktemp("bench"))("bench --baseline", BASELINE)


def test_the_whole_bench_repeats_its_baseline(whole):
    assert figures(whole.exits(0).out).keys() == figures(BASELINE).keys()


@pytest.mark.parametrize("device", ["e1000e", "virtio-net"])
@pytest.mark.parametrize("workload", ["tcp-rx", "tcp-tx"])
def test_damn_costs_little_more_than_no_protection_and_less_than_any_other(whole, workload, device):
    found = {key[2:]: value for key, value in figures(whole.out).items() if key[:2] == (workload, device)}
    damn, off, *others = (
        found["instructions_per_byte", name] for name in ("damn", "off", "deferred", "strict", "untrusted", "shadow")
    )
    assert damn <= 1.10 * off
    assert damn < min(others)

    assert found["copied_per_byte", "off"] == found["copied_per_byte", "strict"] == 0
    assert found["copied_per_byte", "damn"] < 0.1
    assert found["copied_per_byte", "shadow"] > 0.95
    assert found["copied_per_byte", "untrusted"] > 0.05
    assert found["invalidations_per_packet", "strict"] == pytest.approx(found["unmaps_per_packet", "strict"], rel=0.1)
    assert found["invalidations_per_packet", "strict"] > 10 * found["invalidations_per_packet", "deferred"]
    assert found["maps_per_packet", "damn"] < 0.01 < found["maps_per_packet", "deferred"]
    key = workload, device, "instructions_per_byte"
    now, then = ({k: value for k, value in figures(at).items() if k[:3] == key} for at in (whole.out, BASELINE))
    assert now == pytest.approx(then, rel=0.10)


def test_a_cost_of_a_tenth_in_the_map_path_fails_its_baseline(command, reference, inject, monkeypatch, tmp_path):
    """The baseline says how many instructions each mapping has to gain for a byte to cost 10% more."""
    monkeypatch.setattr(plan, "STEPS", plan.STEPS[:1])
    words = "bench tcp-rx -p strict -d e1000e"
    command(words, "--out", "before").exits(0)
    before = {key[2]: value for key, value in figures(tmp_path / "before").items()}
    more = 0.1 * before["instructions_per_byte"] * before["bytes_per_packet"] / before["maps_per_packet"]
    inject(
        boot, "Meter", lambda real, guest, *rest, **named: slow_maps.plant(guest, more) or real(guest, *rest, **named)
    )
    ran = command(words, "--baseline", "before")
    assert "tcp-rx, strict, e1000e: instructions_per_byte has grown" in ran.exits(1).stdout
    after = figures(ran.out)["tcp-rx", "e1000e", "instructions_per_byte", "strict"]
    assert after / before["instructions_per_byte"] == pytest.approx(1.1, abs=0.015)


def test_the_model_stands_to_the_paper_as_recorded(whole):
    bench = rows.load(whole.out)
    modelled = experiments.modelled(bench.rows, bench.curves, hardware.of_the_paper())
    recorded = experiments.modelled(RECORDED.rows, RECORDED.curves, hardware.of_the_paper())
    assert {row.key: row.value for row in modelled if row.metric == "relative_throughput"} == pytest.approx(
        {row.key: row.value for row in recorded if row.metric == "relative_throughput"}, rel=0.05
    )


def test_the_search_misses_more_beside_traffic_and_most_beside_copies(whole):
    curves = rows.load(whole.out).curves
    reads = {(each.workload, each.protection): each.points[2 << 20] for each in curves if each.metric == "search_reads"}
    assert 0 < reads["corun.alone", "off"] < reads["corun", "off"] < reads["corun", "shadow"]


def test_disk_reads_cost_an_invalidation_or_a_copy(whole):
    found = figures(whole.out)
    assert found["nvme.4096", "nvme", "invalidations_per_request", "strict"] == pytest.approx(1, abs=0.02)
    assert found["nvme.4096", "nvme", "copied_per_byte", "shadow"] == pytest.approx(1, abs=0.02)


def test_the_iotlb_evicts_what_was_used_least_recently(whole):
    found = figures(whole.out)
    small, large = (found[f"iotlb.4k-pages.{ring}", "e1000e", "iotlb_misses_per_packet", "damn"] for ring in (64, 1024))
    assert small < 0.02
    assert large == pytest.approx(0.5, abs=0.03)  # two buffers to a page


def upstream_dmapool_counts(reference, folder):
    file = "mm/dmapool.c"
    with build_tree(origin.find("linux"), CHANGES["linux"]) as tree:
        ours, stock = ((top / file).read_text() for top in (tree.tree, tree.tree.with_name("originals")))
    stock += "bool dma_pool_is_out_of_line(void) { return false; }\n"
    (patch := folder / "upstream.patch").write_text(planting.diff(file, ours, stock))
    upstream = kernel.from_build(linux.build(patches=[patch]))
    measured = dmapool.measure_one(replace(reference, kernel=upstream), "strict", counting=True)
    return {row.workload: row.value for row in measured.rows}


def test_out_of_line_dmapool_costs_little_and_does_not_grow(dmagate, reference, tmp_path):
    """Instructions are counted, so the host's speed plays no part.

    The bench's `strict` has the switch compiled in, so both are held against upstream's own file.
    A figure is the median of several boots, since in a few of them two of a small pool's pages share a bucket.
    """
    rows = json.loads((dmagate("bench dmapool --runs 5").exits(0).out / "bench.json").read_text())["rows"]
    counted = {(row["workload"], row["protection"]): row["value"] for row in rows if row["metric"] == "instructions"}
    stock = upstream_dmapool_counts(reference, tmp_path)
    print(stock)
    strict = {workload: value for (workload, protection), value in counted.items() if protection == "strict"}
    assert strict.keys() == stock.keys()
    assert all(strict[workload] <= 1.03 * stock[workload] for workload in stock)
    for workload in (f"dmapool.{size}" for size in (16, 64, 256, 1024, 4096, 68)):
        assert strict[workload] < counted[workload, "hardened"] <= 1.25 * min(strict[workload], stock[workload])
        assert counted[workload, "hardened"] <= 1.10 * stock[workload]
    assert counted["dmapool-growth.1000000", "hardened"] <= 1.03 * counted["dmapool-growth.1000", "hardened"]


# Whether or not the host has them, the bench has to fetch them.
HIDDEN = ("fio", "ethtool")


def test_the_bench_works_without_the_packages_of_the_tests(command, reference, inject, monkeypatch, tmp_path):
    stanzas = Path("/var/lib/dpkg/status").read_text().split("\n\n")
    kept = [stanza for stanza in stanzas if not re.match(r"Package: (fio|librbd1|librados2)\n", stanza)]
    (tmp_path / "status").write_text("\n\n".join(kept))
    (tmp_path / "apt.conf").write_text(f'Dir::State::status "{tmp_path}/status";\n')
    (own := tmp_path / "cache").mkdir()
    for kind in ("sources", "qemu", "linux"):
        (own / kind).symlink_to(cache.root() / kind)
    monkeypatch.setenv("DMAGATE_CACHE", str(own))
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setattr(disk, "BLOCK_SIZES", [512])
    inject(shutil, "which", lambda real, name, **options: None if name in HIDDEN else real(name, **options))
    ran = command("bench nvme -p strict").exits(0)
    assert list(own.glob("programs/fio/**/libceph-common.so.*"))
    assert {row.workload for row in rows.load(ran.out).rows} == {"nvme.512"}
