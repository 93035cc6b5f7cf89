"""The mutation test's data and machinery. Nothing here builds a kernel or boots one."""

import json

import pytest
from pydantic import ValidationError

from dmagate.errors import UsageError
from mutants import planting, regressions, summary
from mutants.judging import Fate, Judge, Ran, stages_of
from mutants.regressions import Regression
from mutants.score import choose, score

SOURCE = "static int f(int x)\n{\n\tg(x + 1);\n\treturn x;\n}\n\nvoid h(void)\n{\n\tf(2);\n}\n"
STAGES = stages_of(["sweep.loans", "reach.whole", "window.read"])


def regression(*edits, name="a-b", **more):
    fields = {
        "half": "first",
        "file": "f.c",
        "function": "f",
        "effect": "It.",
        "protection": "strict",
        "device": "nvme",
    }
    return Regression(**fields | more, name=name, edit=edits or [{"old": "g(", "before": "if (MUTANT) x++;"}])


def planted(*edits):
    text = planting.plant("f.c", SOURCE, [regression(edit) for edit in edits])
    for number in range(len(edits)):
        text = text.replace(f"(dmagate_mutant == {number})", f"M{number}")
    return " ".join(text[text.index("{") + 1 : text.index("}")].split())


def test_there_are_enough_regressions_and_real_fixes():
    known = [each for each in regressions.load() if each.half in regressions.HALVES]
    assert len({each.name for each in known}) == len(known) >= 40
    assert len({each.reverts for each in known if each.reverts}) >= 8
    assert not [each.file for each in known if each.file.startswith("include/")]


def test_statements_stay_outside_the_guards_of_other_edits():
    assert planted(
        {"old": "g(x + 1);", "new": "if (!MUTANT) OLD"},
        {"old": "g(x + 1);", "before": "if (MUTANT) x++;", "after": "if (MUTANT) x--;"},
        {"old": "g(", "before": "if (MUTANT) return 0;"},
    ) == ("if (M1) x++; if (M2) return 0; if (!M0) g(x + 1); if (M1) x--; return x;")


def test_edits_of_one_expression_nest():
    assert planted(
        {"old": "+ 1", "new": "+ !MUTANT"},
        {"old": "x + 1", "new": "(MUTANT ? 0 : OLD)"},
        {"old": "x + 1", "new": "[OLD * MUTANT]"},
    ) == ("g((M1 ? 0 : [x + !M0 * M2])); return x;")


@pytest.mark.parametrize(
    ("edits", "complaint"),
    [
        ([{"old": "y", "new": "MUTANT"}], "0 times"),
        ([{"old": "x", "new": "MUTANT"}], "3 times"),
        ([{"old": "f(2);", "before": "MUTANT;"}], "is not in f"),
        ([{"old": "x + 1", "new": "MUTANT"}, {"old": "+ 1", "new": "MUTANT"}], "overlap"),
        ([{"old": "x +", "new": "(MUTANT OLD)"}, {"old": "+ 1", "new": "(MUTANT OLD)"}], "overlap"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused(edits, complaint):
    with pytest.raises(UsageError, match=complaint):
        planted(*edits)


@pytest.mark.parametrize("edit", [{}, {"before": "x++;"}, {"new": "MUTANT OLD OLD"}, {"befor": "MUTANT"}])
def test_an_edit_must_be_switched(edit):
    with pytest.raises(ValidationError):
        regression({"old": "g("} | edit)


def test_a_name_is_used_once(tmp_path):
    table = (next(regressions.FOLDER.glob("first/*.toml"))).read_text()
    for half in regressions.HALVES:
        (tmp_path / half).mkdir()
        (tmp_path / half / "area.toml").write_text(table)
    with pytest.raises(UsageError, match="more than one"):
        regressions.load(tmp_path)


def test_choosing():
    known = [regression(name="a-b"), regression(name="a-c", half="second"), regression(name="a-d", half="examples")]
    assert choose(known, ["*-b", "a-*"], None) == known[:2]
    assert choose(known, [], "second") == known[1:2]
    with pytest.raises(UsageError, match="a-c"):
        choose(known, ["a-b", "a-c"], "first")


def test_the_stages_cover_every_scenario():
    assert STAGES == {"rules": "sweep. or reach.", "rest": "not (sweep. or reach.)"}
    assert stages_of(["window.read"]) == {"all": ""}


def scripted(out, *codes):
    """A judge whose runs exit with these codes, in turn."""
    judge, left = Judge([], STAGES, out), list(codes)
    judge._run = lambda folder, *_: Ran(left.pop(0), "headline", folder)
    return judge, left


@pytest.mark.parametrize(
    ("device", "codes", "fate"),
    [
        ("nvme", (0, 1), Fate.CAUGHT),
        ("nvme", (0, 3, 0, 1), Fate.CAUGHT),
        ("nvme", (4, 4, 0, 0), Fate.SURVIVED),
        ("nvme", (0, 3, 0, 0), Fate.UNJUDGED),
        ("nvme", (0, 130), Fate.UNJUDGED),
        ("nvme", (1,), Fate.UNJUDGED),
        ("igb", (1, 1), Fate.CAUGHT),
    ],
)
def test_a_fate_follows_from_the_exits_of_baselines_and_runs(tmp_path, device, codes, fate):
    judge, left = scripted(tmp_path, *codes)
    assert judge(regression(device=device)).fate is fate
    assert not left


@pytest.mark.parametrize(("why", "code"), [({}, 1), ({"no_effect": "unreached"}, 0), ({"missed": "no step"}, 0)])
def test_a_survivor_fails_the_score_unless_it_is_explained(tmp_path, capsys, why, code):
    judge, left = scripted(tmp_path, 0, 1, 0, 0, 0)  # the second shares the first's baseline
    chosen = [regression(), regression(name="a-c", half="second", **why)]
    assert score(judge, chosen, 1, tmp_path) == code
    assert not left
    printed = capsys.readouterr().out
    assert "first: caught 1 of 1" in printed and "all: caught 1 of 2" in printed and "a-c (survived)" in printed
    saved = json.loads((tmp_path / summary.FILE).read_text())
    assert saved["complete"] and [each["fate"] for each in saved["regressions"]] == ["caught", "survived"]
