"""`dmagate bench`. Everything here is counted, so the host's speed plays no part."""

import copy
import csv
import json
from xml.etree import ElementTree

import pytest
from quick.test_bench import BASELINE

from dmagate.bench import offload, plan, rows


def figures(folder):
    return {row.key: row.value for row in rows.load(folder).rows}


def test_a_stream_repeats_its_committed_counts_and_fails_a_cheaper_baseline(
    command, reference, inject, monkeypatch, tmp_path
):
    """Only one core receives, at MTU 1500. Another release of Linux or of the compiler may move the counts a little."""
    monkeypatch.setattr(plan, "STEPS", plan.STEPS[:1])
    measured = {}

    def once(real, spec, *more, **named):
        if spec.protection.name not in measured:
            measured[spec.protection.name] = real(spec, *more, **named)
        return copy.copy(measured[spec.protection.name])

    inject(plan, "run", once)
    words = "bench tcp-rx -p off,damn -d e1000e"
    ran = command(words).exits(0)
    now, then = figures(ran.out), figures(BASELINE)
    wanted = {key: then[key] for key in now if key[2] == "instructions_per_byte"}
    assert {key: now[key] for key in wanted} == pytest.approx(wanted, rel=0.10)
    found = {key[2:]: value for key, value in now.items()}
    assert found["instructions_per_byte", "damn"] <= 1.10 * found["instructions_per_byte", "off"]
    assert found["copied_per_byte", "damn"] < 0.1 and found["maps_per_packet", "damn"] < 0.01
    has_tables_figures_and_a_page(ran)

    earlier = json.loads((ran.out / "bench.json").read_text())
    (tmp_path / "same.json").write_text(json.dumps(earlier))
    assert "None of" in command(words, "--baseline", "same.json").exits(0).stdout
    for row in earlier["rows"]:
        row["value"] /= 1.1 if row["metric"] == "instructions_per_byte" else 1
    (tmp_path / "cheaper.json").write_text(json.dumps(earlier))
    assert "instructions_per_byte has grown" in command(words, "--baseline", "cheaper.json").exits(1).stdout


def has_tables_figures_and_a_page(ran):
    with (ran.out / "bench.csv").open() as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(figures(ran.out))
    assert {row["kind"] for row in table} == {"counted", "timed", "modelled"}
    assert r"instructions\_per\_byte" in (ran.out / "bench.tex").read_text()
    assert "hardened" not in "".join(ElementTree.parse(ran.out / "figures/exposure-cost.svg").getroot().itertext())
    assert "data:image/svg+xml" in (ran.out / "report.html").read_text()
    assert "Spread of counted figures" in ran.stdout


def test_with_offloads_segments_are_whole_and_the_caches_are_counted(command, reference, monkeypatch):
    """Under strict the ring's pages lie apart, and an element of so large a ring crosses from one to the next."""
    monkeypatch.setattr(plan, "STEPS", [next(step for step in plan.STEPS if step[0] == "offload")])
    bench, recorded = rows.load(command("bench offload -p strict").exits(0).out), figures(BASELINE)
    found = {row.metric: row.value for row in bench.rows}
    assert found["bytes_per_packet"] == offload.SEGMENT
    assert found == pytest.approx({row.metric: recorded[row.key] for row in bench.rows}, rel=0.10)
    curves = {curve.metric: curve.points for curve in bench.curves}
    assert curves["iotlb_misses"][plan.IOTLB] == pytest.approx(found["iotlb_misses_per_packet"], rel=0.01)  # QEMU's own
    # The device writes each byte once, into a ring of 4 MiB.
    assert curves["write_backs"][2 << 20] == pytest.approx(1, abs=0.1) and curves["write_backs"][16 << 20] < 0.01


def test_losing_a_protection_that_the_baseline_has_cannot_be_judged(command, reference, tmp_path):
    (tmp_path / ".config").write_text(
        reference.kernel.image.with_name("config").read_text().replace("CONFIG_DAMN=y", "")
    )
    ran = command("bench nvme -p damn --kernel .config --kernel", reference.kernel.image, "--baseline", BASELINE)
    assert "lacks CONFIG_DAMN" in ran.exits(3).stdout
    assert "of the baseline's figures were not measured" in ran.stdout


def test_a_figure_that_was_not_measured_does_not_pass(command, reference):
    ran = command("bench nvme -p strict --append iommu.passthrough=1").exits(3)
    assert "not in force" in ran.stdout
    assert not rows.load(ran.out).complete
    assert "did not finish" in command("bench --out other --baseline dmagate-out").exits(2).stderr
    command("bench nvme -d e1000e").exits(4)
    assert "unknown workload 'tcp'" in command("bench tcp").exits(2).stderr
