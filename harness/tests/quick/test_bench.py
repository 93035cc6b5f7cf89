"""How the bench's figures are judged and shown."""

from functools import partial

import pytest
from helpers import cell, results_of

from dmagate.audit.model import Audit
from dmagate.bench import boot, growth, meter, rows
from dmagate.gate.rules import judge
from dmagate.host import paths
from dmagate.reports import costs, files
from dmagate.results import store
from quick.test_reports import HOSTILE, tags_of

BASELINE = paths.ROOT / "results/bench.json"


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
