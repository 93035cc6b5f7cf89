"""The table of real fixes, and how one is judged."""

from types import SimpleNamespace

import pytest

from dmagate.errors import SetupError
from dmagate.host import paths
from dmagate.machine.tables import DEVICES, IOMMUS
from dmagate.results.model import Verdict
from history import fixes

HISTORY = fixes.load()
FIX = fixes.Fix(subject="x", first_in=50, cause="left-mapped:*", says="leak")
ITS, ANOTHER = (SimpleNamespace(id="left-mapped:f", title=title) for title in ("a leak", "something else"))


@pytest.mark.parametrize("fix", HISTORY.fixes, ids=lambda each: each.subject)
def test_each_fix_has_a_cause_or_a_reason_and_lies_between_two_kernels(fix):
    assert sum(map(bool, (fix.cause, fix.missed, fix.set_aside))) == 1
    before, after = HISTORY.around(fix)
    assert before < fix.first_in <= after
    assert not fix.cause or (fix.device in DEVICES and fix.iommu in IOMMUS and fix.scenario)


def test_the_readme_has_the_score():
    told, aside = (sum(bool(getattr(each, key)) for each in HISTORY.fixes) for key in ("cause", "set_aside"))
    assert f"{told} of {len(HISTORY.fixes) - aside}" in (paths.GUEST_KERNEL.parent / "README.md").read_text()


def judged(monkeypatch, before, after, verdict=Verdict.BLOCKED):
    cells = [SimpleNamespace(id="cell", verdict=verdict, reason="why")]
    runs = {43: SimpleNamespace(causes=before, cells=cells), 57: SimpleNamespace(causes=after, cells=cells)}
    monkeypatch.setattr(fixes, "_run", lambda release, *_: runs[release])
    return fixes.judge(FIX, 43, 57)[0]


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [([ITS], [], "told apart"), ([ITS], [ITS], "LOST"), ([], [], "LOST"), ([ANOTHER], [], "LOST")],
)
def test_only_its_own_cause_tells_a_fix_apart(monkeypatch, before, after, outcome):
    assert judged(monkeypatch, before, after) == outcome


def test_a_run_that_was_not_judged_shows_no_absence(monkeypatch):
    with pytest.raises(SetupError, match=r"could not be judged on 6\.12\.57"):
        judged(monkeypatch, [ITS], [], Verdict.INCONCLUSIVE)
