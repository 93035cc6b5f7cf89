"""The gate and the audit catch each regression of harness/mutants."""

import re
import subprocess
import sys

import pytest
from guests.test_audit import audit_of, having, on_planted
from guests.test_rules import run
from stack import attacked

from dmagate import Inconclusive, NvmeDisk
from dmagate.host import paths
from dmagate.rules.bulk import PARTS


def test_double_reads_that_are_planted_in_a_driver_are_new_causes_with_their_lines(command, planted):
    words = "audit -p deferred -d e1000e", *on_planted(planted)
    command(*words, "--out", "first").exits(0)
    ran = command(*words, "--append", "mutant=e1000e-reads-twice", "--baseline", "first/audit.json").exits(1)
    new = having(audit_of(ran)["causes"], standing="new")
    assert {each["id"] for each in new} == {
        "double-read:coherent:e1000_clean_rx_irq",
        "double-read:coherent:e1000_clean_rx_irq_ps",
        "reread:e1000_clean_rx_irq",
    }
    for cause in new:
        [function] = cause["functions"]
        assert re.search(rf"{function} \(\S*netdev\.c:\d+", ran.stdout.partition("\n\n")[0])
        assert cause["lines"][function][0] in (ran.out / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "scenarios", "weakness"),
    [
        ("writable-source", "rights", "rights"),
        ("trusts-external", "subpage", "subpage"),
        ("ignores-length", "subpage", "subpage"),
        ("passes-through", "unmapped", "unmapped"),
        ("copies-stale-in", "stale", "stale"),
    ],
)
def test_a_one_line_regression_fails_without_a_baseline(command, planted, name, scenarios, weakness):
    ran = run(command, planted.parts, name, "-k", scenarios)
    assert " fails" in ran.exits(1).stdout.splitlines()[0] and f"fails (weakness: {weakness})" in ran.stdout


def test_the_gate_catches_every_mutant(tmp_path, reference):
    score = paths.ROOT / "harness/mutants/score.py"
    subprocess.run([sys.executable, score, "--fail-fast", "--out", tmp_path], check=True)


@pytest.mark.parametrize(
    ("name", "scenario", "variant"),
    [("sg-always-writable", "sweep.rights", "real-io"), ("e1000e-sent-head-stays", "reach.idle", "unbound")],
)
def test_real_io_shows_a_breach_without_the_module(command, planted, name, scenario, variant):
    ran = run(command, planted.parts[:1], name, "-k", scenario).exits(1)
    assert ran.cell["variants"][variant]["verdict"] == "exposed"


@pytest.mark.parametrize(
    ("name", "scenario", "variant"),
    [
        ("resource-is-writable", "sweep.rights", "resource"),
        ("nvme-one-long-segment-writable", "sweep.rights", "real-io"),
        ("virtio-net-length-omits-header", "ring.length", "one-too-many"),
    ],
)
def test_a_rare_shape_is_tried(command, planted, name, scenario, variant):
    variants = run(command, planted.parts, name, "-k", scenario).cell["variants"]
    assert [key for key, each in variants.items() if each["verdict"] == "exposed"] == [variant]


@pytest.mark.parametrize("protection", ["deferred", "untrusted"])
def test_a_map_fails_at_the_part_that_is_meant(reference, protection):
    """If maps failed too early, the packets that have just enough addresses would not be sent either."""
    with attacked(reference.spec(protection, "e1000e", "intel")) as guest:
        for _ in range(2):  # Linux remembers that it has run out
            mark = guest.driver.device.mark()
            guest.bulk.failed_maps(guest.module_lender)
            sent = [each.span.length for each in guest.driver.device.accesses(mark) if not each.write]
            assert sent.count(256) == sum(parts - 1 for parts in PARTS)


def test_a_failed_map_that_is_unwound_from_the_wrong_place(command, planted):
    """The driver then reads past its table. With a heap of zeros there, it leaks only near the start of its ring."""
    zeros = "--append", "init_on_alloc=1 init_on_free=1"
    ran = run(command, planted.parts, "virtio-failed-indirect-stays", "-k", "reach.idle", *zeros)
    assert "left mapped" in ran.exits(1).cell["evidence"]["detail"]


def test_a_broken_driver_hides_no_breach_and_blocks_nothing(command, planted, inject):
    def broken(*_):
        raise Inconclusive("the disk does not work")

    inject(NvmeDisk, "start", broken)
    ran = run(command, planted.parts, "sg-never-unmapped", "-k", "sweep.unmapped or sweep.rights").exits(1)
    assert list(ran.verdicts.values()) == ["exposed", "inconclusive"]
