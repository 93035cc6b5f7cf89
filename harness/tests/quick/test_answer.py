"""The short answer of a run, on the terminal and for CI."""

import json
import re
import subprocess

import kcidb_io
import pytest
from fake import FakeRuns, fake_scenario, hits_under
from helpers import cell, results_of

from dmagate.bench import rows
from dmagate.cli.common import claims
from dmagate.cli.watching import Watcher
from dmagate.gate import criteria
from dmagate.gate.rules import judge
from dmagate.gate.waivers import Waiver
from dmagate.host import paths
from dmagate.reports import ci, github, kcidb, runs, terminal
from dmagate.results import store

STATES = {"good": "blocked", "bad": "exposed", "known": "exposed", "open": "inconclusive", "none": "n/a"}
HOSTILE = "x\n::error::forged%0A,y\0"
MAPPED = [
    "dma_map_page_attrs, which ran iommu_dma_map_page dma_info_to_prot",
    "dma_map_single_attrs.constprop.0+0xb0 /build/include/linux/dma-mapping.h:9",
    "? unsure+0x1 /build/drivers/my/nic.c:1",
    "nic_refill+0x1b [nic] /build/out/../drivers/my/nic.c:12",
    "nic_resize+0x2c [nic] /build/drivers/my/nic.c:34",
]
FREED = ["kfree", "skb_free_head+0x1 /build/net/core/skbuff.c:5", "nic_clean+0x3 [nic] /build/drivers/my/nic.c:56"]
OOPS = ["BUG: KASAN: slab-out-of-bounds", " dump_stack_lvl+0x1/0x2", " ? stale+0x1/0x2", " nic_poll+0x1/0x2 [nic]"]


def cause(name, seen, weakness="unmapped", traces=None, **more):
    where = {"protection": seen.protection, "device": seen.device, "iommu": seen.iommu, "cells": [seen.id]}
    told = {"title": "it leaks", "rule": "no leaks", "weakness": weakness, "call": "f", "function": "g", "count": 1}
    return {"id": name, **where, **told, "traces": traces or {"mapped by": MAPPED}} | more


def judged(*cells, baseline=None, waivers=(), **more):
    found = results_of(*cells, claims=claims(), **more)
    found.terms = criteria.of(found, baseline, [Waiver(reason="we know", **each).recorded() for each in waivers])
    return judge(found)


@pytest.fixture
def printed(capsys):
    def lines(judgement, bench=None):
        terminal.show(judgement, bench)
        return [line.strip() for line in capsys.readouterr().out.splitlines()]

    return lines


def many(verdict, number, protection="strict", **more):
    return [cell(verdict, protection, name=f"s.n{each}", reason=f"why {each}", **more) for each in range(number)]


@pytest.mark.parametrize("number", [1, 4, 12, 200])
def test_a_run_that_passes_prints_one_screen_at_any_size(printed, number):
    weak = [each for name in ("off", "deferred", "strict") for each in many("exposed", number, name)]
    strong = [each for name in ("untrusted", "shadow", "damn", "hardened") for each in many("blocked", number, name)]
    waivers = [{"cell": f"s.n{each}.*"} for each in range(0, number, 2)]
    lines = printed(judged(*weak, *strong, baseline=results_of(*weak, *strong, seed=1), waivers=waivers))
    assert len(lines) <= 40 and lines[-1].startswith("The gate passed")
    assert any(line.startswith("s.n0 is exposed in the baseline too") for line in lines)


def test_the_table_never_says_blocked_over_something_worse(printed):
    worse = {"strict": "exposed", "untrusted": "inconclusive", "shadow": "exposed", "deferred": "exposed"}
    cells = [each for name in (*worse, "damn", "hardened") for each in many("blocked", 12, name)]
    cells += [cell(verdict, name) for name, verdict in worse.items()]
    found = judged(*cells, causes=[cause("late:f", cells[48], "window")], waivers=[{"cell": "a.b.shadow.*"}])
    [row] = [line for line in printed(found) if line.startswith("window ")]
    assert " ".join(row.split()) == "window FAIL not judged known gap exposed FAIL blocked"


@pytest.mark.parametrize(
    ("weakness", "traces", "blamed", "named"),
    [
        ("unmapped", {"mapped by": MAPPED}, "nic_refill [nic], /build/out/../drivers/my/nic.c:12", "nic_resize"),
        ("rights", {"unmapped by": FREED, "mapped by": MAPPED}, "nic_refill", "dma_info_to_prot"),
        ("unmapped", {"mapped by": MAPPED, "freed by": FREED}, "nic_clean", "nic_refill"),
        ("unmapped", {"mapped by": MAPPED, "the loan next to it was unmapped by": FREED}, "nic_refill", "nic_clean"),
        (None, {"mapped by": MAPPED, "the wrong unmap": [FREED[0], FREED[2]]}, "nic_clean", "nic_refill"),
    ],
)
def test_a_cause_leads_with_its_guilty_line(printed, weakness, traces, blamed, named):
    cells = [*many("inconclusive", 5, "damn"), *many("exposed", 5, evidence={"command": "again"})]
    lines = printed(judged(*cells, causes=[cause("leak:g", cells[-1], weakness, traces)]))
    assert lines[0].startswith("The cause leak:g fails") and lines[2].startswith(f"called at: {blamed}")
    assert named in " ".join(lines[:5]) and "unsure" not in " ".join(lines)
    assert "repeat: again" in lines[: lines.index("")]


@pytest.mark.parametrize(
    "frames", [["map_loan [dmagate_canary]"], ["loans_ioctl+0x1 [dmagate_canary]", "vfs_ioctl+0x2"]], ids=["new", "old"]
)
def test_dmagates_own_module_is_never_blamed(printed, frames):
    seen, traces = cell("blocked"), {"mapped by": [MAPPED[0], *frames]}
    lines = printed(judged(seen, causes=[cause("surplus:f", seen, traces=traces)]))
    assert "lies within the call" in lines[2] and "dma_info_to_prot" in lines[4] and "ioctl" not in " ".join(lines)


def test_a_cell_does_not_repeat_the_trace_of_its_cause(printed):
    seen = cell("exposed", evidence={"traces": {"mapped by": MAPPED}})
    assert " ".join(printed(judged(seen, causes=[cause("leak:g", seen)]))).count("nic_resize") == 1


def test_a_crash_is_blamed_on_the_first_frame_that_does_not_report_it(printed):
    lines = printed(judged(cell("exposed", evidence={"report": OOPS, "traces": {"mapped by": MAPPED}})))
    assert lines[2] == "at: nic_poll [nic]"


def test_what_got_worse_comes_first(printed):
    old, new = cell("blocked", name="z.z"), cell("exposed", name="z.z")
    lines = printed(judged(*many("exposed", 5), new, baseline=results_of(old)))
    assert lines[0].startswith("z.z.strict.e1000e.intel fails")
    lines = printed(judged(new, baseline=results_of(old), waivers=[{"cell": "z.*"}]))
    assert lines[:2] == ["Against the baseline", "worse: 1 cell: z.z.strict.e1000e.intel (blocked to exposed)"]
    lines = printed(judged(old, baseline=results_of(old, causes=[]), causes=[cause("leak:g", old)]))
    assert lines[lines.index("Against the baseline") + 1] == "new causes: leak:g"


@pytest.mark.parametrize(
    ("window", "subpage", "answer"),
    [
        (("exposed", "blocked"), ("exposed", "exposed"), "yes. It closes 1 cell (window), for "),
        (("exposed", "exposed"), ("exposed", "blocked"), "no. It fails the gate, by a.window"),
        (("exposed", "blocked"), ("blocked", "exposed"), "no. It opens a.subpage, which deferred blocks"),
        (("exposed", "blocked"), ("exposed", "inconclusive"), "cannot tell, with 1 cell not judged"),
        (("inconclusive", "blocked"), ("exposed", "exposed"), "cannot tell, with 1 cell not judged"),
        (("blocked", "blocked"), ("exposed", "blocked"), "not for safety alone. It closes only 1 cell (subpage)"),
        (("blocked", "blocked"), ("exposed", "exposed"), "not for safety. It closes nothing more here, and runs "),
    ],
)
def test_comparing_protections_ends_in_an_answer(printed, window, subpage, answer):
    cells = [
        cell(verdict, protection, weakness, f"a.{weakness}")
        for weakness, verdicts in (("window", window), ("subpage", subpage))
        for protection, verdict in zip(("deferred", "strict"), verdicts, strict=True)
    ]
    lines = printed(judged(*cells), rows.load(paths.ROOT / "results/bench.json"))
    assert lines[lines.index("Should we ship it?") + 1].startswith(f"strict in place of deferred: {answer}")


def test_the_rest_is_one_command_away(command, tmp_path):
    store.save(results_of(*many("blocked", 30, "deferred")), tmp_path / "old")
    store.save(results_of(*many("exposed", 30, "deferred")), tmp_path / "new")
    short = command("compare old new").exits(1).stdout
    whole = command(short.partition("For the rest: dmagate ")[2].partition(",")[0]).exits(1).stdout
    assert "s.n29" not in short and all(f"s.n{each}.deferred.e1000e.intel fails" in whole for each in range(30))
    assert "--full" in command("report new --full --format tap").exits(2).stderr


def test_the_summary_stays_small_whatever_fails():
    long = {"command": "x" * 50_000, "failure": "lost", "console": ["y" * 500] * 20}
    cells = [*many("exposed", 300, evidence=long), *many("inconclusive", 300, "damn", evidence=long)]
    found = judged(*cells, causes=[cause(f"leak:f{number}", each) for number, each in enumerate(cells)])
    assert len(ci.markdown(runs.report(found))) < 20_000


def test_a_finding_is_annotated_on_its_line_of_the_checkout(command, tmp_path):
    seen = cell("blocked")
    causes = [cause("leak:a,b", seen, title=HOSTILE), cause("other", seen, traces={"freed by": FREED[:2]})]
    diff = [{"file": "drivers/my/nic.c", "function": "nic_refill", "fate": "never ran", "lines_not_run": [7, 8]}]
    store.save(results_of(seen, causes=causes, diff=diff), tmp_path)
    (tmp_path / "drivers/my").mkdir(parents=True)
    (tmp_path / "drivers/my/nic.c").write_text("void nic_refill(void) {}")
    (tmp_path / "skbuff.c").write_text("another file of that name")
    ours, theirs, untested = command("report . --format github").exits(1).stdout.splitlines()
    assert ours.startswith("::error file=drivers/my/nic.c,line=12,title=The cause leak%3Aa%2Cb fails")
    assert "forged%250A" in ours and theirs.startswith("::error title=The cause other fails")
    assert untested.startswith("::error file=drivers/my/nic.c,line=7,")
    assert not github.annotations(runs.report(judged(seen)))


def test_kcidb_is_valid_and_has_a_known_finding_as_an_incident(monkeypatch):
    cells = [cell(verdict, name=f"a.{name}", reason=HOSTILE) for name, verdict in STATES.items()]
    cells.append(cell("exposed", "deferred"))
    more = {"causes": [cause("leak:f.isra", cells[0])], "kernel": {"release": HOSTILE, "sha256": HOSTILE}}
    more["plan"] = {"cells": ["a.lost.strict.e1000e.intel"], "applicable": 1}
    report = runs.report(judged(*cells, waivers=[{"cell": "a.known.*"}], **more))
    data = kcidb_io.schema.V5_3.validate_exactly(json.loads(kcidb.kcidb(report)))
    tests = {".".join(each["path"].split(".")[1:3]): each for each in data["tests"]}
    assert {name: each["status"] for name, each in tests.items()} == {
        **{"": "FAIL", "a.good": "PASS", "a.bad": "FAIL", "a.known": "FAIL", "a.open": "ERROR", "a.none": "SKIP"},
        **{"a.b": "DONE", "a.lost": "MISS", "cause.leak_f_isra": "FAIL"},
    }
    [issue], [incident], [build] = data["issues"], data["incidents"], data["builds"]
    assert (incident["test_id"], incident["issue_id"]) == (tests["a.known"]["id"], issue["id"])
    assert issue["comment"] == "we know" and {each["build_id"] for each in data["tests"]} == {build["id"]}
    assert len({each["id"] for each in data["tests"]}) == len(tests)

    monkeypatch.setenv(kcidb.BUILD, "our_ci:7")
    data = kcidb_io.schema.V5_3.validate_exactly(json.loads(kcidb.kcidb(report)))
    assert "builds" not in data
    assert {(each["origin"], each["build_id"]) for each in data["tests"]} == {("our_ci", "our_ci:7")}


def test_a_bad_build_id_is_refused_before_the_run(command, monkeypatch):
    monkeypatch.setenv(kcidb.BUILD, "7")
    assert "ORIGIN:ID" in command("run").exits(2).stderr


@pytest.mark.parametrize(("system", "codes"), [("NIPA", [0, 1, 1, 250, 0]), ("autopkgtest", [0, 1, 1, 1, 77])])
def test_the_manuals_scripts_map_the_exit_codes(tmp_path, system, codes):
    scripts = re.findall(r"```sh\n(.*?)```", (paths.ROOT / "docs/gate.md").read_text(), re.S)
    [script] = [each for each in scripts if f"For {system}" in each]
    start = f"export TMPDIR={tmp_path}; DESC_FD=1; git() {{ :; }}; dmagate() {{ return $status; }}\n"
    assert [subprocess.run(["bash", "-c", f"status={each}; {start}{script}"]).returncode for each in range(5)] == codes


@pytest.mark.parametrize("fail_fast", [False, True])
def test_a_failure_is_told_at_once_and_may_end_the_run(tmp_path, monkeypatch, capsys, fail_fast):
    def later(guest, *_):
        said.append(capsys.readouterr().err)
        return guest.attempt(guest.protection == "deferred")

    said, scenarios = [], [fake_scenario(hits_under("deferred", "strict"), "a.first"), fake_scenario(later, "b.later")]
    found = FakeRuns(tmp_path, monkeypatch)(*scenarios, protections=["strict", "untrusted"], fail_fast=fail_fast)
    assert (found.exit, store.load(tmp_path / "out").complete) == (1, not fail_fast)
    assert (len(found.results.cells), bool(said)) == ((1, False) if fail_fast else (4, True))
    assert "Found: a.first.strict.nvme.intel fails" in (said[0] if said else capsys.readouterr().err)


@pytest.mark.parametrize(("seen_later", "told"), [(True, False), (False, True)])
def test_a_cause_is_not_told_while_a_later_cell_may_excuse_it(capsys, seen_later, told):
    first, later = cell("blocked", causes=["leak:g"]), cell("blocked", name="c.d", causes=["leak:g"] * seen_later)
    run = judged(first, later, causes=[cause("leak:g", first)], waivers=[{"cell": "c.d.*", "cause": "leak:*"}]).results
    (watch := Watcher(run, fail_fast=False))(first)
    assert not capsys.readouterr().err
    run.causes[0].cells += [later.id] * seen_later
    watch(later)
    assert ("Found: The cause leak:g fails" in capsys.readouterr().err) == told == (judge(run).exit == 1)
