"""`dmagate bench`. Everything here is counted, so the host's speed plays no part."""

import csv
import json
import os
import sys
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import Dmagate, cell, results_of, slow
from test_reports import HOSTILE, tags_of

from dmagate.audit.model import Audit
from dmagate.bench import boot, growth, meter, model, rows
from dmagate.gate.rules import judge
from dmagate.host import paths
from dmagate.reports import costs, files
from dmagate.results import store

BASELINE = paths.ROOT / "results/bench.json"
# Only the one-core streams at MTU 1500; `make test-slow` runs all.
FEWER = "from dmagate.bench import plan; plan.STEPS[:] = plan.STEPS[:2]"

each_stream = pytest.mark.parametrize(
    ("workload", "device"),
    [("tcp-rx", "e1000e"), slow("tcp-tx", "e1000e"), slow("tcp-rx", "virtio-net"), slow("tcp-tx", "virtio-net")],
)


def figures(folder):
    return {row.key: row.value for row in rows.load(folder).rows}


@pytest.fixture(scope="module")
def streams_on(reference, tmp_path_factory):
    @cache
    def measured(workload, device):
        words = f"bench {workload} -p off,deferred,strict,untrusted,shadow,damn -d {device}"
        return Dmagate(tmp_path_factory.mktemp("bench"))(words, sabotage=FEWER).exits(0)

    return measured


@pytest.fixture
def streams(streams_on):
    return streams_on("tcp-rx", "e1000e")


@each_stream
def test_damn_costs_little_more_than_no_protection_and_less_than_any_other(streams_on, workload, device):
    measured = figures(streams_on(workload, device).out)
    found = {key[2:]: value for key, value in measured.items() if key[:2] == (workload, device)}
    instructions = {
        protection: value for (metric, protection), value in found.items() if metric == "instructions_per_byte"
    }
    damn, off = instructions.pop("damn"), instructions.pop("off")
    assert damn <= 1.10 * off
    assert damn < min(instructions.values())

    assert found["copied_per_byte", "off"] == found["copied_per_byte", "strict"] == 0
    assert found["copied_per_byte", "damn"] < 0.1
    assert found["copied_per_byte", "shadow"] > 0.95
    assert found["copied_per_byte", "untrusted"] > 0.05
    assert found["invalidations_per_packet", "strict"] == pytest.approx(found["unmaps_per_packet", "strict"], rel=0.1)
    assert found["invalidations_per_packet", "strict"] > 10 * found["invalidations_per_packet", "deferred"]
    assert found["maps_per_packet", "damn"] < 0.01 < found["maps_per_packet", "deferred"]


@each_stream
def test_the_counts_repeat_those_that_are_committed(streams_on, workload, device):
    """Another release of Linux or of the compiler may move them a little."""
    now, then = figures(streams_on(workload, device).out), figures(BASELINE)
    wanted = {key: then[key] for key in now if key[2] == "instructions_per_byte"}
    assert {key: now[key] for key in wanted} == pytest.approx(wanted, rel=0.10)


def test_it_writes_tables_figures_and_a_page(streams):
    with (streams.out / "bench.csv").open() as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(figures(streams.out))
    assert {row["kind"] for row in table} == {"counted", "timed", "modelled"}
    assert r"instructions\_per\_byte" in (streams.out / "bench.tex").read_text()
    assert "hardened" not in "".join(ElementTree.parse(streams.out / "figures/exposure-cost.svg").getroot().itertext())
    assert "data:image/svg+xml" in (streams.out / "report.html").read_text()
    assert "Spread of counted figures" in streams.stdout


def test_a_baseline_fails_a_cost_that_has_grown(dmagate, streams, tmp_path):
    words, one = "bench tcp-rx -p damn -d e1000e --baseline", f"{FEWER}[:1]"
    assert "None of" in dmagate(words, streams.out, sabotage=one).exits(0).stdout
    cheaper = json.loads((streams.out / "bench.json").read_text())
    for row in cheaper["rows"]:
        row["value"] /= 1.1 if row["metric"] == "instructions_per_byte" else 1
    (tmp_path / "cheaper.json").write_text(json.dumps(cheaper))
    assert "instructions_per_byte has grown" in dmagate(words, "cheaper.json", sabotage=one).exits(1).stdout


@pytest.mark.slow
def test_a_cost_of_a_tenth_in_the_map_path_fails_its_baseline(dmagate, streams):
    """The baseline says how many instructions each mapping has to gain for a byte to cost 10% more."""
    where = ("tcp-rx", "e1000e", "strict")
    before = {key[2]: value for key, value in figures(streams.out).items() if key[:2] + key[3:] == where}
    more = 0.1 * before["instructions_per_byte"] * before["bytes_per_packet"] / before["maps_per_packet"]
    planted = f"{FEWER}[:1]; import slow_maps; slow_maps.plant({more})"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    ran = dmagate(
        "bench tcp-rx -p strict -d e1000e --baseline", streams.out, sabotage=planted, env={"PYTHONPATH": path}
    )
    assert "tcp-rx, strict, e1000e: instructions_per_byte has grown" in ran.exits(1).stdout
    after = figures(ran.out)["tcp-rx", "e1000e", "instructions_per_byte", "strict"]
    assert after / before["instructions_per_byte"] == pytest.approx(1.1, abs=0.015)


def row_of(value, metric="instructions_per_byte", protection="strict"):
    where = {"workload": "tcp-rx", "protection": protection, "device": "e1000e"}
    return rows.Row(**where, metric=metric, value=value, unit="", kind="counted")


def test_only_a_figure_that_does_not_repeat_is_allowed_its_noise():
    misses = partial(row_of, metric="iotlb_misses_per_packet")
    assert growth.has_grown(misses(1), misses(1.1), 0.05)
    unlabelled = misses(1, protection="shadow")  # as in a released bench.json
    assert [growth.has_grown(unlabelled, misses(value), 0.05) for value in (1.2, 1.3)] == [False, True]
    assert [row.noise for row in growth.labelled([unlabelled, row_of(1)], 1)] == [0.2, None]

    [steady], [erratic] = (growth.labelled([row_of(1), row_of(other)], 2) for other in (1.02, 1.2))
    assert (steady.noise, erratic.noise) == (None, 0.2)
    assert "1.1 (noisy)" in costs.as_latex(rows.Bench(format=1, rows=[erratic]))
    assert [growth.has_grown(erratic, row_of(value), 0.05) for value in (1.3, 1.4)] == [False, True]
    assert growth.has_grown(steady, erratic, 0.05)


def test_no_count_of_instructions_is_excused_as_noisy():
    counts = [row for row in rows.load(BASELINE).rows if row.metric.startswith("instructions")]
    assert counts
    assert all(growth.has_grown(row, row.model_copy(update={"value": row.value * 1.06}), 0.05) for row in counts)


@pytest.mark.parametrize(
    ("values", "figure"), [([1.04], 1.04), ([1.1, 1.12], 1.11), ([1.1, 1, 1.02], 1.02), ([1.1, 1, 1.12], 1.1)]
)
def test_growth_is_confirmed_by_more_boots(values, figure):
    boots = (boot.Measured([row_of(value)]) for value in values)
    outcome = boot.confirmed(partial(next, boots), [row_of(1)], 0.05)
    assert [row.value for row in outcome.rows] == values
    assert [row.value for row in rows.averaged(outcome.rows)] == [figure]


def test_a_spoilt_sample_is_outvoted():
    spoilt, *others = ({"instructions": count, "payload": 100} for count in (280, 250, 252))
    assert not meter.agree([spoilt, others[0]])
    assert meter.agree([spoilt, *others])


def test_losing_a_protection_that_the_baseline_has_cannot_be_judged(dmagate, reference, tmp_path):
    (tmp_path / ".config").write_text(
        reference.kernel.image.with_name("config").read_text().replace("CONFIG_DAMN=y", "")
    )
    ran = dmagate("bench nvme -p damn --kernel .config --kernel", reference.kernel.image, "--baseline", BASELINE)
    assert "lacks CONFIG_DAMN" in ran.exits(3).stdout
    assert "of the baseline's figures were not measured" in ran.stdout


def test_a_figure_that_was_not_measured_does_not_pass(dmagate, reference):
    ran = dmagate("bench nvme -p strict --append iommu.passthrough=1").exits(3)
    assert "not in force" in ran.stdout
    assert not rows.load(ran.out).complete
    assert "did not finish" in dmagate("bench --out other --baseline dmagate-out").exits(2).stderr
    dmagate("bench nvme -d e1000e").exits(4)
    assert "unknown workload 'tcp'" in dmagate("bench tcp").exits(2).stderr


@pytest.mark.slow
def test_disk_reads_cost_an_invalidation_or_a_copy(dmagate, reference):
    found = figures(dmagate("bench nvme -p strict,shadow").exits(0).out)
    assert found["nvme.4096", "nvme", "invalidations_per_request", "strict"] == pytest.approx(1, abs=0.02)
    assert found["nvme.4096", "nvme", "copied_per_byte", "shadow"] == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_the_iotlb_evicts_what_was_used_least_recently(dmagate, reference):
    fewer = "from dmagate.bench import iotlb, plan; iotlb.RINGS = 64, 1024; plan.STEPS[:] = plan.STEPS[-8:][:1]"
    found = figures(dmagate("bench iotlb -p damn", sabotage=fewer).exits(0).out)
    small, large = (found[f"iotlb.4k-pages.{ring}", "e1000e", "iotlb_misses_per_packet", "damn"] for ring in (64, 1024))
    assert small < 0.02
    assert large == pytest.approx(0.5, abs=0.03)  # two buffers to a page


def test_the_model_follows_its_formula():
    def counts(protection, *values):
        metrics = ("instructions_per_byte", "copied_per_byte", "invalidations_per_packet", "bytes_per_packet")
        where = {"workload": "tcp-rx.mtu9000", "protection": protection, "device": "d", "unit": "", "kind": "counted"}
        return [rows.Row(**where, metric=metric, value=value) for metric, value in zip(metrics, values, strict=True)]

    _, strict = model.modelled(counts("off", 1, 0, 0, 9268) + counts("strict", 2, 1, 1, 9268))
    assert (strict.value, strict.paper, strict.kind) == (round(1.208 / 2.916, 3), round(50 / 66, 3), "modelled")


def test_sections_keep_the_gates_judgement_and_stay_text(tmp_path):
    def page(text):
        where = {"protection": text, "device": text}
        finding = where | {
            "kind": "double-read",
            "memory": "coherent",
            "functions": [text] * 2,
            "lines": {text: [text]},
            "count": 1,
        }
        audited = [where | {"outcome": "inconclusive", "reason": text}]
        store.save_as(Audit(format=1, audited=audited, findings=[finding]), tmp_path / "audit.json")
        row = where | {"workload": text, "metric": text, "value": 1, "unit": text, "kind": "counted"}
        rows.save(rows.Bench(format=1, complete=False, problems=[text], rows=[row]), tmp_path)
        files.refresh_page(tmp_path)
        return (tmp_path / "report.html").read_text()

    files.write_all(judge(results_of(cell("exposed"))), tmp_path)
    assert tags_of(page(HOSTILE + "\n<!-- costs and audit -->\n")) == tags_of(page("x"))
    assert page("x").count("The gate failed") == page("x").count('id="audit"') == 1
    assert r"\$\textbackslash{}" in costs.as_latex(
        rows.Bench(format=1, rows=[rows.load(tmp_path).rows[0].model_copy(update={"workload": "$\\"})])
    )
