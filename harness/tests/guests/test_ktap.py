"""results.tap, as the kernel's own parser reads it."""

import importlib

import pytest
from helpers import cell, results_of

from dmagate.builds.tree import unpacked
from dmagate.gate import criteria
from dmagate.gate.rules import judge
from dmagate.gate.waivers import Waiver
from dmagate.host import paths
from dmagate.reports import ktap, runs
from dmagate.results import store
from dmagate.sources import origin


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.syspath_prepend(unpacked(origin.find("linux")) / "tools/testing/kunit")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    parser = importlib.import_module("kunit_parser")
    monkeypatch.setattr(parser.stdout, "print_with_timestamp", lambda _: None)

    def parsed(results):
        text = ktap.tap(runs.report(judge(results)))
        whole = parser.parse_run_tests(text.splitlines())
        assert not whole.counts.errors and not whole.counts.crashed
        return whole, text

    return parsed


def test_each_cell_has_its_variants_nested(parse):
    results = store.load(paths.ROOT / "harness/tests/released/results.json")
    whole, _ = parse(results)
    assert whole.status.name == "SUCCESS"
    assert {test.name: [each.name for each in test.subtests] for test in whole.subtests} == {
        each.id: list(each.variants) if len(each.variants) > 1 else [] for each in results.cells
    }


def test_a_known_finding_is_an_expected_failure(parse):
    results = results_of(cell("exposed", variants={"a": "exposed", "b": "blocked"}))
    assert parse(results)[0].status.name == "FAILURE"
    results.terms = criteria.of(results, waivers=[Waiver(cell="*", reason="we know").recorded()])
    whole, text = parse(results)
    assert whole.status.name == "SUCCESS" and "\n  ok 1 a # XFAIL we know\n  ok 2 b\nok 1 a.b.strict" in text


@pytest.mark.parametrize(
    "text",
    ["Kernel panic - not syncing: VFS: no root", "reboot: System halted", "Subtest: x", "a # SKIP", "\nok 1", ""],
)
def test_a_doubt_is_not_green_whatever_the_guest_says(parse, text):
    stray = cell("blocked", variants={text: "blocked", "b": "blocked"}, stray_report="WARNING")
    whole, _ = parse(results_of(cell("inconclusive", name="c.d", reason=text), stray, cell("blocked", name="e.f")))
    assert (whole.counts.failed, whole.counts.passed) == (2, 3)
