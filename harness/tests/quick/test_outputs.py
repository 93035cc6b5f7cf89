"""A verdict has to get out whole: through the exit code, and into the folder given as --out."""

import os
from pathlib import Path

import pytest
from helpers import cell, results_of

from dmagate.cli import outputs
from dmagate.gate.rules import judge
from dmagate.host.files import write_atomically
from dmagate.reports import files
from dmagate.results import store

EMPTY_SHARD = "run --shard 9999/9999"


def leave(folder, *cells):
    """What a run leaves."""
    store.save(results_of(*cells), folder)
    files.write_all(judge(results_of(*cells)), folder)
    for each in cells:
        write_atomically(folder / "cells" / each.id / "console.log", each.id.encode())
    return folder


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("verdict", "code"), [("blocked", 0), ("exposed", 1)])
def test_the_state_of_the_terminal_changes_no_verdict(dmagate, tmp_path, verdict, code):
    leave(tmp_path, cell(verdict))
    assert dmagate("report .", preexec_fn=lambda: os.closerange(0, 3)).code == code
    reader, writer = os.pipe()
    os.close(reader)
    assert dmagate("report .", stdout=writer, stderr=writer).code == code
    os.close(writer)
    with Path("/dev/full").open("w") as full:
        assert dmagate("report .", stdout=full).code == code
        assert dmagate("report . --format tap", stdout=full).code == (code or 3)


def test_a_failed_gate_outranks_a_report_that_cannot_be_written(command, tmp_path):
    assert "cannot write" in command("report --out /proc/x", leave(tmp_path, cell("exposed"))).exits(1).stderr


@pytest.mark.parametrize("words", ["run -p nope", "run --no-such-option", "run --kernel missing", "merge missing"])
def test_an_early_end_moves_the_earlier_files_aside(command, tmp_path, words):
    out = leave(tmp_path / "out", cell("blocked"))
    earlier = names(out)
    (out / "cells/notes.txt").touch()
    command(f"{words} --out=out").exits(2)
    assert names(out) == {"cells/notes.txt", *(f"outdated/{name}.old" for name in earlier)}


def test_an_early_end_of_a_bench_moves_only_its_own_files(command, tmp_path):
    out = leave(tmp_path / "dmagate-out", cell("blocked"))
    earlier = names(out)
    (out / "bench.json").write_text('{"format": 1, "rows": []}')
    files.refresh_page(out)
    command("bench nope").exits(2)
    assert names(out) == {*earlier, "outdated/bench.json.old"}
    assert 'id="costs"' not in (out / "report.html").read_text()


def test_an_early_end_leaves_its_baseline_in_place(command, tmp_path):
    out = leave(tmp_path / "dmagate-out", cell("blocked"))
    assert command("run --baseline dmagate-out/results.json").exits(2).cell["verdict"] == "blocked"
    assert not (out / "junit.xml").exists()


def test_a_folder_takes_one_run_at_a_time(command, tmp_path):
    out = leave(tmp_path / "dmagate-out", cell("blocked"))
    earlier = names(out)
    with outputs.RUN.held(out):
        for words in (EMPTY_SHARD, "report dmagate-out", "merge dmagate-out"):
            assert "another dmagate is writing" in command(words).exits(2).stderr
        command("run -p nope").exits(2)
    assert names(out) == earlier


@pytest.mark.parametrize("out", ["1", "3"])
def test_merge_keeps_the_evidence_of_its_shards_and_no_other(command, tmp_path, out):
    cells = [cell("blocked", name=f"a.n{number}") for number in (1, 2, 3)]
    for number, each in enumerate(cells, 1):
        leave(tmp_path / str(number), each)
    command("merge 1 2/results.json --out", out).exits(0)
    assert sorted(path.read_text() for path in (tmp_path / out).rglob("console.log*")) == [cells[0].id, cells[1].id]
