"""A verdict has to get out whole: through the exit code, and into the folder given as --out."""

from dataclasses import replace

import pytest
from helpers import cell, results_of
from quick.test_outputs import EMPTY_SHARD, leave

from dmagate.cell.dispatch import dispatch
from dmagate.cell.plan import CellKey
from dmagate.cell.run import Run
from dmagate.cell.work import Task, Workers
from dmagate.cli import outputs
from dmagate.errors import SetupError

R = "run -j1 -p strict -d nvme -k window.read"


@pytest.mark.parametrize(("verdict", "code"), [("exposed", 1), ("blocked", 3)])
def test_a_failed_gate_outranks_a_lost_worker(command, reference, inject, verdict, code):
    def lost(_, run, *__):
        run._found.cells += results_of(cell(verdict)).cells
        raise SetupError("a worker failed")

    inject(Run, "run", lost)
    ran = command(R).exits(code)
    assert "a worker failed" in ran.stderr
    assert "not ok" in (ran.out / "results.tap").read_text()


def test_nothing_of_an_earlier_run_outlives_its_results(command, reference, tmp_path):
    out = leave(tmp_path / "dmagate-out", cell("blocked"))
    command(EMPTY_SHARD).exits(0)
    assert {path.name for path in out.iterdir()} == {"results.json", *outputs.RUN.reports}


def test_a_lost_worker_is_named_and_not_taken_for_a_signal(reference, tmp_path):
    (tmp_path / "my_own.py").write_text("import os; os._exit(0)")
    setup, task = replace(reference, attacks=(tmp_path,)), Task(CellKey("my.own", "off", "nvme", "none"), None, "")
    with pytest.raises(SetupError, match="a worker failed"):
        dispatch(setup, [task], Workers(0, ["popen"]), print)


def test_fail_fast_stops_every_worker_at_the_first_failure(dmagate, reference, tmp_path):
    (tmp_path / "mine.toml").write_text('[protection.mine]\nextends = "deferred"\nadds = ["window"]')
    ran = dmagate("run -j2 --fail-fast --define mine.toml -p mine -d nvme,e1000e -k window.read -k window.write")
    assert "Found: The cause still-cached:dma_unmap_" in ran.exits(1).stderr
    assert (ran.results["complete"], ran.cell["verdict"]) == (False, "exposed")
