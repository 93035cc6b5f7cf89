"""What the command line does with a real kernel."""

import json
import os
from dataclasses import replace

import pytest

from dmagate.audit.model import Audited, Cause, Finding
from dmagate.audit.watch import Watched
from dmagate.bench import boot, rows
from dmagate.cell import dispatch, plan
from dmagate.cli import benching, cmdline
from dmagate.errors import UsageError
from dmagate.gate import waivers
from dmagate.host import progress
from dmagate.scenarios import catalogue


def test_bisect_has_its_own_exit_codes(dmagate, reference):
    dmagate("run --bisect -p nope").exits(128)
    dmagate("run --bisect --no-such-option").exits(128)
    dmagate("run --bisect -d nvme -k firewall").exits(125)


def test_nothing_applicable_exits_4_and_says_why(command, reference):
    assert "nvme is not a NIC" in command("run -d nvme -k firewall").exits(4).stdout
    assert "no IOTLB" in command("run -p strict --iommu viommu -k window.read").exits(4).stdout
    command("run -d nvme -k e1000e").exits(4)


def test_progress_counts_only_the_cells_that_run(command, reference, monkeypatch):
    monkeypatch.setattr(progress, "PIPE_INTERVAL", 0)
    ran = command("run -p off -d e1000e -k", "ring.id or memory.unmapped").exits(0)
    assert sorted(ran.verdicts.values()) == ["exposed", "n/a"]
    assert "running 1 cell: 1/1\n" in ran.stderr


def test_changed_picks_the_scenarios_that_guard_the_files(command, reference):
    ran = command("run -p off -d nvme --shard 999/999 --changed README ./mm/dmapool.c").exits(0)
    sweeps = {f"sweep.{name}" for name in ("other-device", "pool", "stale", "unmapped", "window")}
    pools = {"pool.handle", "pool.next-block", "pool.pointer-leak"}
    assert set(ran.results["plan"]["cells"]) == {f"{name}.off.nvme.none" for name in pools | sweeps}
    command("run --changed fs/ext4/inode.c").exits(4)


def test_config_is_what_the_reference_kernel_is_built_from(command, reference):
    wanted = [line for line in command("config").exits(0).stdout.splitlines() if line.startswith("CONFIG_")]
    assert "CONFIG_INTEL_IOMMU=y" in wanted
    assert set(wanted) <= set(reference.kernel.image.with_name("config").read_text().splitlines())


def test_kernel_arguments_add_up_and_a_waiver_does_not_excuse_them(command, reference, tmp_path):
    (tmp_path / "w.toml").write_text('[[waiver]]\ncell = "window.*"\nreason = "known"')
    words = "run -p strict -d nvme -k window.read --append iommu.strict=0 --append loglevel=7 --waivers w.toml"
    ran = command(words, "--seed", 1, "--seed", 2).exits(1)
    assert "no waiver covers a failed boot or read-back" in ran.stdout
    assert "--seed was given 2 times" in ran.stderr
    assert "drivers/nvme/host/" in ran.cell["guards"]


@pytest.mark.parametrize("verb", ["run -k window.read", "shell", "audit", "bench nvme"])
def test_a_command_line_that_the_kernel_would_cut_is_refused(command, reference, verb):
    assert "too long" in command(f"{verb} -p strict -d nvme --append", "x" * 2100).exits(2).stderr


def test_the_command_line_is_measured_in_bytes_and_with_the_kernels_own(reference):
    room = 2047 - len(reference.spec("strict", "nvme", "intel").kernel_arguments) - 1
    full = reference.spec("strict", "nvme", "intel", "x" * room)
    cmdline.check([full])
    for spec in (
        replace(full, append="é" + full.append[1:]),
        replace(full, kernel=replace(full.kernel, options={"CMDLINE": '"a"'})),
        replace(full, append="a", kernel=replace(full.kernel, options={"CMDLINE_OVERRIDE": "y"})),
    ):
        with pytest.raises(UsageError, match="--append"):
            cmdline.check([spec])


def test_a_trial_cannot_end_the_run(command, reference, own):
    assert "os._exit(0)" in command("run -p strict -d nvme", *own(lambda *_: os._exit(0))).exits(3).cell["reason"]


def test_a_named_protection_that_the_kernel_lacks(command, reference, tmp_path):
    config = reference.kernel.image.with_name("config").read_text()
    (tmp_path / ".config").write_text(config.replace("CONFIG_INTEL_IOMMU=y", ""))
    ran = command("run -p off,strict -d nvme -k window.read --kernel .config --kernel", reference.kernel.image)
    assert "every cell of the protection strict is n/a: the kernel lacks CONFIG_INTEL_IOMMU" in ran.exits(3).stdout


@pytest.mark.parametrize(
    ("path", "device"),
    [
        ("drivers/virtio/virtio_ring.c", "virtio-net"),
        ("/src/linux/drivers/nvme", "nvme"),
        ("a\nblock/blk-mq.c", "nvme"),
    ],
)
def test_a_change_to_a_driver_picks_every_scenario_on_its_device(command, reference, path, device):
    planned = command("run -p strict --shard 999/999 --changed", path).exits(0).results["plan"]["cells"]
    assert {f"{name}.strict.{device}.intel" for name in catalogue.load()} <= set(planned)
    assert "window.read.strict.e1000e.intel" not in planned


def test_run_records_the_shipped_waivers_beside_the_users(command, reference, monkeypatch, tmp_path):
    (tmp_path / "own").write_text('[[waiver]]\ncell = "pool.*"\nreason = "own"')
    monkeypatch.setattr(waivers, "shipped", lambda *_: [waivers.ShippedWaiver(cell="pool.*", reason="shipped")])
    ran = command("run --shard 9999/9999 --waivers own").exits(0)
    assert [(each["reason"], each["shipped"]) for each in ran.results["terms"]["waivers"]] == [
        ("own", False),
        ("shipped", True),
    ]


ROW = {"workload": "nvme.512", "protection": "strict", "device": "nvme", "value": 1, "unit": "1", "kind": "counted"}


@pytest.mark.parametrize(
    ("metrics", "more", "code", "said"),
    [
        ("ab", "", 0, "None of 2"),
        ("a", "", 3, "the baseline lacks 1 of the counted figures"),
        ("abb", "", 2, "twice"),
        ("ab", "-p damn", 3, "the protection damn was asked for"),
    ],
)
def test_a_bench_passes_only_what_it_compared(command, reference, monkeypatch, tmp_path, metrics, more, code, said):
    (tmp_path / "old.json").write_text(json.dumps({"format": 1, "rows": [ROW | {"metric": name} for name in metrics]}))
    outcome = boot.Measured([rows.Row(**ROW, metric=name) for name in "ab"])
    monkeypatch.setattr(benching, "tasks", lambda *_: [])
    monkeypatch.setattr(dispatch, "boots", lambda *given: given[-1](outcome))
    ran = command(f"bench nvme -p strict --baseline old.json {more}").exits(code)
    assert said in ran.stdout + ran.stderr
    assert code == 2 or all(
        said in (ran.out / name).read_text() for name in ("bench.junit.xml", "bench.tap", "bench.md")
    )


AUDITED = {"protection": "strict", "device": "nvme", "outcome": "done"}
FINDING = AUDITED | {"kind": "double-read", "memory": "coherent", "functions": ["f"], "count": 1}


@pytest.mark.parametrize(
    ("before", "findings", "more", "code"),
    [
        ({}, [FINDING], "", 0),
        ({"outcome": "inconclusive"}, [FINDING], "", 1),
        ({"device": "igb"}, [], "", 3),
        ({}, [], "-p damn", 3),
    ],
)
def test_an_audit_passes_only_what_it_compared(command, reference, monkeypatch, tmp_path, before, findings, more, code):
    (tmp_path / "old.json").write_text(json.dumps({"format": 1, "audited": [AUDITED | before], "findings": findings}))
    found = [Finding(**each, causes=["c"]) for each in findings]
    causes = [Cause(**each, id="c", title="t", fix="f", kinds=["double-read"], findings=1) for each in findings]
    monkeypatch.setattr(plan, "why_no_guest", lambda spec: "no DAMN" if spec.protection.name == "damn" else "")
    monkeypatch.setattr(dispatch, "boots", lambda *given: given[-1](Watched(Audited(**AUDITED), found, causes)))
    command(f"audit -p strict -d nvme --baseline old.json {more}").exits(code)
