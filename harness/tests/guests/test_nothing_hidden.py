"""On real guests: a run that tested less than was asked, or saw a kernel's bug, does not pass."""

import json
import re
import signal
import subprocess

import pytest
from expected import lacking

FAILING = "run -p strict -d nvme -k window.read --append iommu.passthrough=1"


def test_one_cpu_no_ipv6_and_no_firewall_cost_only_their_own_variants(command, reference):
    words = "run -p deferred -d virtio-net -k", "sweep.rights or reach.idle or firewall.payload or rights.stream"
    arguments = "nosmp ipv6.disable=1 initcall_blacklist=nf_tables_module_init"
    ran = command(*words, "--append", arguments).exits(3)
    found = lacking(ran)
    assert found.pop(("sweep.rights", "second-cpu")) == {"two-cpus"}
    assert found.pop(("reach.idle", "second-cpu")) == {"traffic"}
    assert found.pop(("firewall.payload", "string-match")) == {"string", "gro"}
    assert "udp6-medium" in found.pop(("firewall.payload", "ipv6"))
    assert "udp4-medium" in found.pop(("firewall.payload", "firewall"))
    assert not found
    assert ran.cells["firewall.payload.deferred.virtio-net.intel"]["variants"]["peek-tcp"]["verdict"] == "exposed"
    assert ran.verdicts["rights.stream.deferred.virtio-net.intel"] == "blocked"
    for said in (ran.stdout, command("doctor --append", arguments).exits(3).stdout):
        assert all(fix in said for fix in ("without nosmp", "without ipv6.disable", "CONFIG_NF_TABLES_INET"))


@pytest.mark.parametrize("more", ["", "quiet"])
def test_a_warning_during_the_boot_is_shown_and_does_not_pass(command, reference, more):
    """Linux answers this argument with a WARN, long before it has a console."""
    words = "run -p deferred -d nvme -k", "window.read or rights.transmit"
    ran = command(*words, "--append", f"rcutree.rcu_fanout_leaf=1 {more}").exits(3)
    assert list(ran.verdicts.values()) == ["inconclusive", "exposed"]
    assert all("rcu_init_geometry" in cell["stray_report"] for cell in ran.cells.values())
    for text in (ran.stdout, *((ran.out / name).read_text() for name in ("summary.md", "junit.xml", "report.html"))):
        assert "rcu_init_geometry" in text and "start_kernel" in text


def test_repeat_sh_gives_the_runs_verdict_from_anywhere(command, reference, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    (tmp_path / "mine.toml").write_text('[protection.mine]\nextends = "deferred"')
    words = "run --define mine.toml -p mine -d nvme -k window.read"
    earlier = command(words).exits(0).results
    for outcome in (earlier["cells"][0], *earlier["cells"][0]["variants"].values()):
        outcome["verdict"] = "blocked"
    (tmp_path / "earlier.json").write_text(json.dumps(earlier))
    [script] = command(words, "--baseline", "earlier.json").exits(1).out.glob("cells/*/repeat.sh")
    again = subprocess.run(["sh", script], cwd="/", capture_output=True)
    assert (again.returncode, b"the baseline has user, kernel as blocked" in again.stdout) == (1, True), again.stderr


def test_a_signal_while_gdb_is_awaited_keeps_the_failed_cell(dmagate, reference):
    process = dmagate.start(f"{FAILING} --gdb")
    assert any(re.search("target remote", line) for line in process.stderr)
    process.terminate()
    assert dmagate.finish(process).exits(128 + signal.SIGTERM).cell["verdict"] == "exposed"
