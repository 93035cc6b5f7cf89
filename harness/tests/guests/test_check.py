"""`check` runs the user's command under the monitor."""

import sys

import pytest
from helpers import as_options

from guests.test_what_ran import FILE, HUNK

RESIZE = "ethtool -G $DEVICE rx 128"


def test_a_leak_in_a_resize_is_named_and_the_same_kernel_without_it_passes(command, planted, tmp_path):
    kernel = as_options(*planted.parts)
    ran = command("check -j1 --append mutant=e1000e-resize-leaks -c", RESIZE, *kernel).exits(1)
    assert "e1000_set_ringparam" in " ".join(ran.stdout.splitlines()[:5])
    assert all(each["proof"] for each in ran.results["causes"])

    (tmp_path / "patch").write_text(f"--- a/{FILE}\n+++ b/{FILE}\n{HUNK.format(90, 'e1000_clean_jumbo_rx_irq')}")
    pings = "ping -c1 -w9 $PEER && ip netns exec $REMOTE_ARGS ping -c1 -w9 $LOCAL_V4"
    ran = command("check -j1 --diff patch -c", f"{RESIZE} && {pings}", *kernel).exits(3)
    assert (ran.cell["verdict"], ran.results["causes"]) == ("blocked", [])
    assert "e1000_clean_jumbo_rx_irq" in ran.stdout and "never ran" in ran.stdout
    assert "e1000_set_ringparam" in ran.results["coverage"]["e1000e"]["functions"]["ran"]


def test_a_leak_on_an_error_path_shows_when_maps_fail(command, planted):
    words = "check -j1 --fail-maps --append mutant=e1000e-failed-open-leaks -c"
    ran = command(words, "ip link set $DEVICE down; ip link set $DEVICE up", *as_options(*planted.parts)).exits(1)
    assert "left-mapped:e1000e_setup_tx_resources:coherent" in ran.stdout


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("echo said$((6*7)); dd if=$DEVICE of=/dev/null count=1; exit 7", "failed with status 7"),
        ("echo said$((6*7))", "did no DMA"),
    ],
)
def test_a_command_that_shows_nothing_is_no_pass(command, reference, text, why):
    ran = command("check -j1 -d nvme -c", text).exits(3)
    assert why in ran.stdout and "said42" in ran.stdout


def test_a_command_that_hangs_is_no_pass(command, reference, monkeypatch):
    monkeypatch.setattr("dmagate.cell.check.STEPS", 0.2)
    assert "did not end within 3 s" in command("check -j1 -d nvme -c", "sleep 1000").exits(3).stdout


def test_scripts_come_with_what_they_need(command, reference, tmp_path):
    scripts = {
        "outer.sh": "#!/bin/bash\nset -e\n[[ -e /sys/bus/pci/devices/$PCI/driver ]]\n./inner.py $DEVICE\n",
        "inner.py": f"#!{sys.executable}\nimport sys, unidiff\nprint('read', len(open(sys.argv[1], 'rb').read(9)))\n",
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    ran = command("check -j1 -d nvme --with outer.sh --with inner.py -c ./outer.sh").exits(0)
    assert (ran.out / "cells" / ran.cell["id"] / "output.txt").read_text() == "read 9\n"


def test_a_shell_has_the_monitor(command, planted):
    ran = command("shell -p strict --append mutant=e1000e-resize-leaks -c", RESIZE, *as_options(*planted.parts))
    assert "The monitor found left-mapped:" in ran.exits(0).stderr
