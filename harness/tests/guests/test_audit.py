"""`dmagate audit` on real guests."""

import json
import re

import pytest
from helpers import as_options
from quick.test_audit import BASELINE

from dmagate.audit import workload
from dmagate.machine import plugins

DEVICES = ("e1000e", "virtio-net", "nvme")
MAX_CAUSES = 15


def audit_of(ran):
    return json.loads((ran.out / "audit.json").read_text())


def having(findings, **fields):
    return [each for each in findings if fields.items() <= each.items()]


def on_planted(planted):
    return [*as_options(*planted.parts), "--vmlinux", planted.vmlinux]


def test_a_missing_sealing_hook_is_named_with_its_line(command, planted):
    words = "audit -p hardened -d e1000e --append mutant=copy-is-not-sealed --baseline"
    said = command(words, BASELINE, *on_planted(planted)).exits(1).stdout
    assert re.search(r"a new double-read in streaming memory, in .*skb_(copy|move)_bits", said.partition("\n\n")[0])
    assert re.search(r"skb_(copy|move)_bits \(\S*net/core/skbuff\.c:\d+\)", said)


@pytest.mark.parametrize(
    ("module", "name", "fault", "reason"),
    [
        (workload, "exercise", lambda *_, **__: None, "saw no traffic"),
        (workload, "exercise", lambda real, guest, look, bound: look(), "can reach no page"),
        (plugins, "arm", lambda *_: None, "the plugin does not know"),
    ],
    ids=["no-workload", "no-io", "no-plugin"],
)
def test_an_audit_that_cannot_have_seen_anything_exits_3(command, reference, inject, module, name, fault, reason):
    inject(module, name, fault)
    assert reason in command("audit -d nvme -p strict").exits(3).stdout


def test_it_finds_the_pools_pointers_and_the_late_unmap(command, reference):
    ran = command("audit -p deferred -d nvme").exits(0)
    assert {each["id"] for each in audit_of(ran)["causes"]} >= {"late-unmap", "dmapool"}
    assert "dma_pool_alloc" in (ran.out / "report.html").read_text()
