"""The known bugs of stock Linux: what each one's fix does to mainline."""

import functools
import shlex
from fnmatch import fnmatchcase

import pytest
from helpers import Dmagate, as_options

from dmagate.builds import linux
from dmagate.gate.cases import Status
from dmagate.gate.rules import judge
from dmagate.machine.tables import DEVICES
from dmagate.results import store
from dmagate.sources import bugs
from dmagate.sources.changes import CHANGES, FIXES
from dmagate.sources.commits import Patch

SHOWN = [bug for bug in bugs.load() if bug.command]
UNSTEADY = {bug.command for bug in SHOWN if bug.unsteady}
FIXED = [bug for bug in bugs.load() if bug.fix]
each_fixed = pytest.mark.parametrize("bug", [bug for bug in SHOWN if bug.fix], ids=lambda bug: bug.name)
# It does for a device with an arena what two of the fixes do for all, in the same lines.
[SUPERSEDED] = CHANGES["mainline"].patch_folder.glob("*-iommu-dma-zero-noncontiguous-*")
KEEP_THEIR_PAGES = ("virtio-net", "virtio-net-packed", "virtio-net-direct", "virtio-net-ats", "vfio-user", "igb")


def area(bug):
    """Fixes in different areas change code that no one device runs both of."""
    folder = min(Patch.read(bug.fix).files).rpartition("/")[0]
    return "core" if folder in ("drivers/iommu", "kernel/dma") else folder.removesuffix("e")  # e1000 and e1000e


def round_of(bug):
    """One kernel has the first fix of each area, the next the second, and so on. That saves most builds."""
    place = [each for each in FIXED if area(each) == area(bug)].index(bug)
    return tuple(each for each in FIXED if [one for one in FIXED if area(one) == area(each)].index(each) == place)


def mainline(fixed):
    """With the fixes of these bugs, and of no others."""
    built = linux.build(
        reference=linux.Reference.MAINLINE,
        flavour="drivers+vmxnet3",
        patches=[bug.fix for bug in fixed if bug.fix.parent == FIXES],
        without=[SUPERSEDED, *(bug.fix for bug in FIXED if bug not in fixed)],
    )
    return tuple(as_options(built / "bzImage", built / "config"))


@pytest.fixture(scope="module")
def run(reference, tmp_path_factory):
    @functools.cache
    def once(options, kernel):
        return Dmagate(tmp_path_factory.mktemp("run"))("", *shlex.split(options), "-j1", *kernel)

    return once


def shows(bug, ran):
    """The run has to have judged its cell, whatever it found."""
    assert ran.cell["verdict"] in ("exposed", "blocked"), ran.stdout
    if ran.cell["scenario"] == bug.finding:
        return ran.cell["verdict"] == "exposed"
    return any(fnmatchcase(cause["id"], bug.finding) for cause in ran.results["causes"])


@each_fixed
def test_a_fix_removes_its_finding(run, bug):
    assert shows(bug, run(bug.command, mainline(())))
    assert not shows(bug, run(bug.command, mainline(round_of(bug))))


@each_fixed
def test_a_run_names_the_bug_and_its_fix_and_does_not_fail(run, bug):
    ran = run(bug.command, mainline(()))
    assert bug.line in ran.stdout
    assert ran.code in ((0, 1, 3) if bug.command in UNSTEADY else (0,)), ran.stdout


@pytest.mark.parametrize("device", DEVICES)
def test_with_all_fixes_strict_needs_no_waiver(run, device):
    """What is left is by design: pages that a driver keeps mapped, and ATS."""
    ran = run(f"run -p strict -d {device} -k 'not driver.values'", mainline(FIXED))
    judgement = judge(store.load(ran.out))
    waived, failing = ({case.name for case in judgement.having(each)} for each in (Status.WAIVED, Status.FAILS))
    assert waived == ({"memory.unmapped"} if device == "virtio-net-ats" else set()), ran.stdout
    assert not judgement.having(Status.UNJUDGED), ran.stdout
    assert all(name.startswith("firewall.") for name in failing), ran.stdout
    assert ("firewall.rewrite" in failing) == (device in KEEP_THEIR_PAGES), ran.stdout
