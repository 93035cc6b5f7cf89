"""Files of earlier releases open whole, and are judged as those releases judged them."""

import json

import pytest
from helpers import cell, results_of

from dmagate.audit import model
from dmagate.audit.baseline import compare
from dmagate.bench import rows
from dmagate.gate import audits, benches
from dmagate.gate.rules import judge
from dmagate.host import paths
from dmagate.reports import files, html, story
from dmagate.results import store

HERE = paths.ROOT / "harness/tests"
FIRST, FIRST_AUDIT, SECOND = HERE / "released-results.json", HERE / "released-audit.json", HERE / "released"


def holds(new, old):
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(
    ("load", "path"),
    [
        *((store.load, path) for path in (HERE / "format-1.json", FIRST, SECOND / "results.json")),
        *((model.load, path) for path in (FIRST_AUDIT, SECOND / "audit.json")),
        (rows.load, SECOND / "bench.json"),
    ],
    ids=range(6),
)
def test_a_file_opens_whole_and_is_migrated_once(tmp_path, load, path):
    store.save_as(load(path), again := tmp_path / "again.json")
    assert holds(json.loads(again.read_text()), json.loads(path.read_text()))
    assert load(again).model_dump() == load(path).model_dump()


@pytest.mark.parametrize("path", [HERE / "format-1.json", FIRST, SECOND], ids=range(3))
def test_released_results_pass_alone_and_against_themselves(command, path):
    command("report --out reports", path).exits(0)
    assert "Note: compared" in command("compare", path, path).exits(0).stdout


def test_a_released_audit_and_bench_pass_against_themselves():
    audit, bench = model.load(SECOND), rows.load(SECOND)
    compare(audit, model.load(SECOND))
    assert audits.judge(audit, model.load(SECOND), {}).exit == benches.judge(bench, bench, 5, {}).exit == 0


def test_the_first_release_has_its_claims_witnesses_and_console():
    found = store.load(FIRST)
    assert found.claims["strict"].weaknesses == ["unmapped", "rights", "window"] and found.claims["as-shipped"].as_found
    witnesses = story.witnesses(found.cells[0])
    assert witnesses["udp6-medium"] == "witnessed: hit under off, on Linux 6.12.122-dmagate"
    assert witnesses["udp4-small"] == "not witnessed"
    logged = cell("blocked", evidence={"console": ["a line"]})
    assert "may be of other cells" in html.page(judge(results_of(logged)))
    assert "may be of other cells" not in html.page(judge(results_of(logged, claims={})))


def test_a_recorded_baseline_is_migrated_too():
    def code(now, earlier):
        baseline = {"complete": True, "cells": {now.id: earlier}, "left_out": 1, "left_out_judged": 0}
        return judge(results_of(now, terms={"day": "2026-01-01", "baseline": baseline})).exit

    assert code(cell("exposed", "off", variants={"a": "exposed"}), {"verdict": "blocked"}) == 1
    now = cell("blocked", variants={"a": "blocked", "b": "n/a"})
    now.variants["b"].no_target = True
    for witnessed, expected in ((None, 0), (True, 3)):
        variants = {name: {"verdict": "blocked", "witnessed": witnessed} for name in "ab"}
        assert code(now, {"verdict": "blocked", "variants": variants}) == expected


@pytest.mark.parametrize("more", [{}, {"causes": None}])
def test_an_audit_without_causes_shows_its_findings(tmp_path, more):
    written = json.loads(FIRST_AUDIT.read_text()) | more
    (tmp_path / model.FILE).write_text(json.dumps(written))
    files.refresh_page(tmp_path)
    page = (tmp_path / files.PAGE).read_text()
    assert page.count('<th scope="row">') == len(written["findings"])
    assert "This audit.json has no causes" in page


def test_the_accelerator_is_named_only_if_it_was_kvm():
    assert "tcg" not in html.page(judge(results_of(cell("blocked"))))
    assert "(kvm)" in html.page(judge(results_of(cell("blocked"), accel="kvm")))
