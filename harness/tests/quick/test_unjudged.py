"""What did not run, and what was seen outside a trial: in the gate, and in the reports."""

import tomllib
from datetime import date

import pytest
from helpers import cell, results_of

from dmagate.bench.rows import Bench, Row
from dmagate.gate import benches, rules
from dmagate.gate.cases import Status
from dmagate.reports import changes, ci, costs, files, html, ktap, runs, terminal
from dmagate.reports.wording import summary
from dmagate.results import store
from dmagate.results.model import RecordedWaiver as Waiver
from dmagate.results.model import VariantOutcome
from quick.test_gate import ANY, OTHER, judge

MODULE = [Waiver(cell="*", lacks=["canary-module"], reason="no headers")]
SHIPPED = [Waiver(cell="a.*", reason="stock", shipped=True)]
FIX = "give the kernel's headers to --kernel"
STRAY = {
    "stray_report": "WARNING: CPU: 0 PID: 1 at a.c:1 boot",
    "evidence": {"report": ["WARNING", " deep_frame+0x4/0x9"]},
}


def lacking(verdict="inconclusive", *arguments, piece="canary-module", in_force=True, variants=None, **more):
    found = cell(verdict, *arguments, variants={"ran": "blocked"} if variants is None else variants, **more)
    found.in_force = in_force
    found.variants["sweep"] = VariantOutcome(verdict="inconclusive", reason=FIX, lacks=piece)
    return found


@pytest.mark.parametrize(
    ("found", "alone", "shipped", "plain"),
    [
        (lacking(), 0, 0, 0),
        (lacking(variants={"other": "n/a"}, in_force=None), 0, 0, 0),
        (lacking("exposed", "deferred", variants={"hit": "exposed"}), 0, 0, 0),
        (lacking("exposed", variants={"hit": "exposed"}), 1, 0, 0),
        (lacking(piece="ipv6"), 3, 3, 0),
        (lacking("exposed", piece="ipv6", variants={"hit": "exposed"}), 1, 3, 0),
        (lacking(variants={"lost": "inconclusive"}), 3, 3, 0),
        (lacking(**STRAY), 3, 3, 0),
        (lacking(in_force=False), 3, 3, 3),
        (lacking(variants={}, in_force=False), 3, 3, 3),
        (lacking(variants={"unbooted": "inconclusive"}, in_force=None), 3, 3, 3),
        (lacking(in_force=None), 3, 3, 3),
    ],
    ids=range(12),
)
def test_a_waiver_for_a_piece_excuses_that_and_nothing_else(found, alone, shipped, plain):
    results = results_of(found, OTHER)
    assert judge(results).exit != 0 and judge(results, waivers=SHIPPED).exit != 0
    assert judge(results, waivers=MODULE).exit == alone
    for waivers, expected in ((MODULE + SHIPPED, shipped), (MODULE + SHIPPED + ANY, plain), (ANY, plain)):
        assert judge(results, waivers=waivers).exit == judge(results, waivers=waivers[::-1]).exit == expected


def test_a_waiver_for_a_piece_keeps_its_cells_and_its_day():
    for change in ({"cell": "c.*"}, {"until": date(2020, 1, 1)}):
        assert judge(results_of(lacking()), waivers=[MODULE[0].model_copy(update=change)]).exit == 3
    [note] = judge(results_of(cell("exposed")), waivers=MODULE).notes
    assert note == "the waiver for * that lacks canary-module is not needed by any cell of this run"


def test_a_waiver_for_a_piece_against_a_baseline():
    def code(now, **before):
        return judge(results_of(now), results_of(cell("blocked", "off", variants=before)), waivers=MODULE).exit

    assert code(lacking("inconclusive", "off"), ran="blocked", sweep="blocked") == 0
    assert code(lacking("inconclusive", "off"), ran="blocked", gone="blocked") == 3
    assert code(lacking("exposed", "off", variants={"ran": "exposed"}), ran="blocked", sweep="blocked") == 1


def test_a_cell_with_one_judged_variant_is_judged_and_serves_in_a_baseline():
    partly = results_of(lacking("inconclusive", "off"))
    same = judge(partly, partly, waivers=MODULE)
    assert (same.exit, same.notes) == (0, ["compared 1 cell with the baseline"])
    assert "the same: 1 cell" in next(changes.of(same)).lines
    assert judge(results_of(lacking("exposed", "off", variants={"ran": "exposed"})), partly, waivers=MODULE).exit == 1
    assert judge(results_of(cell("n/a", "off"), OTHER), results_of(*partly.cells, OTHER), waivers=MODULE).exit == 3
    assert judge(results_of(lacking(variants={}, in_force=None)), waivers=MODULE).problems == ["no cell was judged"]


def test_a_verdict_that_no_variant_accounts_for_does_not_pass():
    for verdict in ("exposed", "blocked"):
        found = results_of(OTHER)
        found.cells.append(cell(verdict, variants={"a": "n/a"}))
        assert rules.judge(found).exit == 3


def test_a_missing_piece_is_told_once_with_a_waiver_that_works(command, tmp_path):
    store.save(results_of(*(lacking(name=f"a.n{number}") for number in range(100))), tmp_path)
    said = command("report .").exits(3).stdout
    markdown = (tmp_path / "summary.md").read_text()
    for text in (said, markdown):
        assert text.count(FIX) == text.count("100 variants in 100 cells") == 1 and "cannot be judged" not in text
    pasted = said[said.index("[[waiver]]") :].partition("\n\n")[0]
    assert tomllib.loads(pasted) == tomllib.loads(markdown.partition("```toml")[2].partition("```")[0])
    assert "[[waiver]]" in (tmp_path / files.PAGE).read_text()
    assert (tmp_path / "junit.xml").read_text().count("<error message") == 100

    (tmp_path / "w.toml").write_text(pasted)
    said = command("merge . --waivers w.toml").exits(0).stdout
    assert said.count(FIX) == 1 and "waived: 100 of them" in said and "[[waiver]]" not in said
    assert said.endswith("Variants: 100 of 200 judged, 0 n/a, 100 not run or inconclusive (100 waived).\n")
    command("report dmagate-out").exits(0)


def test_the_last_line_counts_variants():
    cells = cell("exposed", "off", variants={"a": "exposed", "b": "n/a"}), lacking(), OTHER
    assert summary(judge(results_of(*cells))) == (
        "The gate could not judge: 1 exposed, 1 blocked, 0 n/a, 1 inconclusive (1 not judged, 1 exposed where nothing "
        "is claimed). Variants: 3 of 5 judged, 1 n/a, 1 not run or inconclusive."
    )


@pytest.mark.parametrize(
    ("verdict", "protection", "bare"),
    [("blocked", "strict", 3), ("exposed", "off", 3), ("exposed", "strict", 1), ("n/a", "strict", 3)],
)
def test_only_the_users_own_waiver_covers_a_stray_report(verdict, protection, bare):
    found = results_of(cell(verdict, protection, in_force=True, **STRAY), OTHER)
    assert [judge(found, waivers=each).exit for each in ([], SHIPPED, MODULE, ANY)] == [bare, 3, bare, 0]
    assert judge(found, found).exit == 3


@pytest.mark.parametrize("waivers", [[], ANY])
@pytest.mark.parametrize("verdict", ["blocked", "exposed", "inconclusive"])
def test_every_report_shows_a_stray_report_and_its_trace_once(capsys, verdict, waivers):
    cells = [cell(verdict, id=f"a.b.strict.nic{number}.intel", in_force=True, **STRAY) for number in range(3)]
    cells[1].stray_report = cells[1].stray_report.replace("PID: 1", "PID: 77")
    cells[1].reason = "another reason"
    judgement = judge(results_of(cell(verdict, in_force=True), *cells), waivers=waivers)
    terminal.show_all(judgement)
    said = capsys.readouterr().out
    assert said.count("at a.c:1 boot") == said.count("deep_frame") == 1
    terminal.show(judgement)
    report = runs.report(judgement)
    for text in (capsys.readouterr().out, ci.markdown(report)):
        assert text.count("at a.c:1 boot") == 1 and (waivers or verdict == "exposed" or "deep_frame" in text)
    for text in (ci.junit(report), ktap.tap(report), html.page(judgement)):
        assert "at a.c:1 boot" in text and "deep_frame" in text


def test_retries_are_shown_if_there_were_any(command, tmp_path):
    found = cell("blocked", variants={"a": "blocked"}, trials=5, retries=31)
    found.variants["a"].retries = 31
    store.save(results_of(found, OTHER), tmp_path)
    assert command("report . --cell *").exits(0).stdout.count("retries: ") == 1
    assert command("report . --format html").stdout.count("retries: 31") == 1


def bench_of(*values, **more):
    where = {"workload": "nvme.512", "protection": "strict", "device": "nvme", "unit": "1", "kind": "counted"}
    return Bench(format=1, rows=[Row(**where, metric=f"m{n}", value=each) for n, each in enumerate(values)], **more)


@pytest.mark.parametrize(
    ("found", "baseline", "code"),
    [
        (bench_of(1), None, 0),
        (bench_of(1.04), bench_of(1), 0),
        (bench_of(1.06), bench_of(1, 1), 1),
        (bench_of(1), bench_of(1, 1), 3),
        (bench_of(1, 1), bench_of(1), 3),
        (bench_of(1), bench_of(), 3),
        (bench_of(1, complete=False), None, 3),
        (bench_of(1, problems=["fio cannot be had"]), None, 3),
        (bench_of(skipped=["no disk"]), None, 4),
    ],
    ids=range(9),
)
def test_a_bench_passes_only_if_all_was_measured_and_nothing_grew(found, baseline, code):
    judgement = benches.judge(found, baseline, 5, {})
    assert judgement.exit == code
    assert ("not ok" in ktap.tap(costs.report(judgement))) == bool(code)
    assert [case.id for case in judgement.having(Status.FAILS)] == (["nvme.512.strict.nvme.m0"] if code == 1 else [])
