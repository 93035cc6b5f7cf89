"""The gate's rules for what the monitor found."""

import json
from xml.etree import ElementTree

import pytest
from helpers import cell, results_of

from dmagate.cli.common import Gate, claims
from dmagate.errors import UsageError
from dmagate.gate import criteria, waivers
from dmagate.gate.rules import judge
from dmagate.results import store

KNOWN = "left-mapped:e1000_alloc_rx_buffers_ps:from-device:page"
SECOND = "left-mapped:e1000_alloc_rx_buffers_ps:from-device"


def run(*ids, verdict="exposed", name="reach.jumbo", protection="strict", weakness="unmapped", old=False, **more):
    seen = cell(verdict, protection, "unmapped", name, {"one": verdict}, in_force=True)
    where = {"protection": protection, "device": "e1000e", "iommu": "intel", "cells": [seen.id]}
    told = {"title": "it leaks", "rule": "no leaks", "weakness": weakness, "call": "f", "function": "g", "count": 1}
    causes = [{"id": each, **where, **told, **more} for each in ids]
    return results_of(seen, claims=claims(), **{} if old else {"causes": causes})


@pytest.fixture
def gate(tmp_path):
    def judged(results, baseline=None, waiver=""):
        results.terms = criteria.of(results, baseline, [each.recorded(shipped=True) for each in waivers.shipped()])
        (tmp_path / "waivers.toml").write_text(f'[[waiver]]\nreason = "ours"\n{waiver}' if waiver else "")
        return judge(Gate(None, [tmp_path / "waivers.toml"]).bind(results, ["reach.jumbo"]))

    return judged


def failing(judgement):
    return [case.breach.id for case in judgement.cases if case.breach and case.status == "fails"]


def test_a_cause_fails_though_its_cell_is_blocked(gate):
    assert gate(run(SECOND, verdict="blocked")).exit == 1
    assert gate(run(verdict="blocked")).exit == 0


def test_a_shipped_waiver_excuses_only_its_cause(gate):
    assert gate(run(KNOWN)).exit == 0
    assert failing(gate(run(KNOWN, SECOND))) == [SECOND]


def test_a_known_bug_excuses_a_cell_only_if_it_was_seen_there_and_can_expose_it(gate):
    leak = "left-mapped:cp_start_xmit:to-device"
    judgement = gate(run(leak, name="reach.idle"))
    assert judgement.exit == 0 and all("fixes/8139cp-failed-map.patch" in case.excuse for case in judgement.cases)
    assert gate(run(name="reach.idle")).exit == 1
    assert gate(run(leak, name="reach.flush")).exit == 1
    assert gate(run(leak, name="reach.idle"), run(leak, name="reach.idle", verdict="blocked")).exit == 1


@pytest.mark.parametrize(("variant", "code"), [("failures", 0), ("traffic", 1)])
def test_a_known_bug_of_an_error_path_excuses_no_leak_in_plain_io(gate, variant, code):
    results = run("left-mapped:nvme_prep_rq:to-device", name="reach.idle")
    results.cells[0].variants[variant] = results.cells[0].variants.pop("one")
    assert gate(results).exit == code


def test_a_bug_of_later_kernels_excuses_nothing_in_earlier_ones():
    [waiver] = (each for each in waivers.shipped() if each.cause.startswith("left-mapped:nvme_prep_rq"))
    assert [waiver.holds_for(each) for each in ("6.12.122+deb12-amd64", "6.17.0-rc1", "7.3.8")] == [False, True, True]


def test_a_baseline_excuses_only_its_causes(gate):
    assert gate(run(SECOND), run(SECOND)).exit == 0
    assert failing(gate(run(SECOND, "other"), run(SECOND))) == ["other"]
    assert failing(gate(run(SECOND), run(SECOND, protection="deferred"))) == [SECOND]


def test_a_shipped_waiver_does_not_excuse_a_fixed_bug_that_comes_back(gate):
    assert failing(gate(run(KNOWN, name="check"), run(name="check", verdict="blocked"))) == [KNOWN]


def test_a_baseline_without_causes_works_and_is_called_coarser(gate):
    judgement = gate(run(SECOND), run(old=True))
    assert judgement.exit == 0 and any("coarser" in note for note in judgement.notes)
    assert failing(gate(run(SECOND, verdict="blocked"), run(verdict="blocked", old=True))) == [SECOND]


def test_a_stock_bug_that_shows_by_chance_is_no_regression(gate):
    before = run(verdict="blocked")
    assert gate(run("freed-table:replaced", verdict="blocked"), before).exit == 0
    assert gate(run("freed-table:lower", verdict="blocked"), before).exit == 1


def test_a_waiver_for_a_cell_works_and_is_called_coarser(gate):
    judgement = gate(run(SECOND, name="reach.idle"), waiver='cell = "reach.idle.*"')
    assert judgement.exit == 0 and "names no cause" in judgement.cases[-1].why
    assert gate(run(SECOND, name="reach.idle"), waiver='cell = "reach.flush.*"').exit == 1


@pytest.mark.parametrize("name", ["reach.idle", "check"])
def test_a_waiver_for_a_cause_excuses_it_and_its_cell_and_no_other(gate, name):
    waiver = f'cause = " {SECOND.upper()} "'
    assert gate(run(SECOND, name=name), waiver=waiver).exit == 0
    assert failing(gate(run(SECOND, "other", name=name), waiver=waiver)) == ["other"]
    assert gate(run(name=name), waiver=waiver).exit == 1
    assert gate(run(SECOND, name=name), waiver=f'{waiver}\ncell = "*.deferred.*"').exit == 1
    assert gate(run(SECOND, name=name), waiver=f"{waiver}\nuntil = 2020-01-01").exit == 1


def test_a_waiver_for_a_cause_does_not_excuse_a_fault_that_aims(gate):
    assert gate(run(SECOND, name="memory.unmapped"), waiver=f'cause = "{SECOND}"').exit == 1


def test_a_misuse_fails_where_nothing_is_claimed(gate):
    assert gate(run("left-mapped:f", protection="off")).exit == 0
    assert gate(run("wrong-size:f", protection="off", weakness=None)).exit == 1


@pytest.mark.parametrize("waiver", ["until = 2030-01-01", 'cause = ""', 'cause = "a"\nlacks = "module"'])
def test_a_waiver_that_names_nothing_or_two_things_is_refused(gate, waiver):
    with pytest.raises(UsageError, match="cause"):
        gate(run(), waiver=waiver)


def test_shards_add_their_causes_up(tmp_path):
    parts = [(tmp_path, run(SECOND, name=name, traces={"mapped by": ["map", f"{name}+0x1"]})) for name in ("a", "b")]
    [cause] = store.merge(parts).causes
    assert (cause.count, len(cause.cells), len(cause.traces)) == (2, 2, 2)


def test_every_report_tells_a_failing_cause_as_text(command, tmp_path):
    trace = "<script>guilty</script>+0x1"
    (tmp_path / "results.json").write_text(json.dumps(run(SECOND, traces={"mapped by": [trace]}).model_dump()))
    ran = command("report results.json").exits(1)
    assert trace in ran.stdout and f'cause = "{SECOND}"' in ran.stdout
    failures = ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")
    assert any(trace in each.text for each in failures)
    assert all(trace in (tmp_path / name).read_text() for name in ("summary.md", "results.tap"))
    assert "&lt;script&gt;guilty" in (tmp_path / "report.html").read_text()
