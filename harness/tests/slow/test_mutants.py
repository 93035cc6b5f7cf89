"""The gate and the audit catch each regression of harness/mutants."""

import re
import subprocess
import sys

import pytest
from guests.test_audit import audit_of, having, on_planted
from guests.test_rules import run

from dmagate.host import paths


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
    assert ran.exits(1).stdout.splitlines()[0].endswith(f"fails (weakness: {weakness})")


def test_the_gate_catches_every_mutant(tmp_path, reference):
    subprocess.run([sys.executable, paths.ROOT / "harness/mutants/score.py", "--out", tmp_path], check=True)
