"""What the command line does before it boots anything."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from dmagate.audit.model import Audited, Cause, Finding
from dmagate.audit.watch import Watched
from dmagate.bench import boot, rows
from dmagate.cell import dispatch, guards, plan
from dmagate.cli import benching, cmdline
from dmagate.errors import UsageError
from dmagate.host import paths
from dmagate.machine.tables import BUILT_IN
from dmagate.scenarios import catalogue


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-p stirct", "Did you mean strict?"),
        ("-d e1000ee", "Did you mean e1000e?"),
        ("--iommu ,", "unknown IOMMU"),
        ("-k firewall.rewirte", "Did you mean firewall.rewrite?"),
        ("-k (strict", "not an expression"),
        ("-k test_", "matches no cell id"),
        ("--shard 0/3", "counts from 1"),
        ("-p off,strict --iommu none", "only with -p off"),
        ("--repeat 0", "--repeat"),
        ("--kernel missing", "does not exist"),
        ("--attacks missing", "not a folder with scenarios"),
        ("--qemu /bin/true", "not a QEMU"),
        ("bzImage", "goes after --kernel"),
        ("--shard 1/2 --shard 2/2", "--shard takes one value"),
        ("--baseline a --baseline b", "--baseline takes one value"),
        ("--no-such-option", "--no-such-option"),
    ],
)
def test_wrong_usage_names_its_cause(dmagate, arguments, cause):
    assert cause in dmagate(f"run {arguments}").exits(2).stderr


def test_bisect_has_its_own_exit_codes(dmagate, reference):
    dmagate("run --bisect -p nope").exits(128)
    dmagate("run --bisect --no-such-option").exits(128)
    dmagate("run --bisect -d nvme -k firewall").exits(125)


def test_nothing_applicable_exits_4_and_says_why(dmagate, reference):
    assert "nvme is not a NIC" in dmagate("run -d nvme -k firewall").exits(4).stdout
    assert "no IOTLB" in dmagate("run -p strict --iommu viommu -k window.read").exits(4).stdout
    dmagate("run -d nvme -k e1000e").exits(4)


def test_progress_counts_only_the_cells_that_run(dmagate, reference):
    often = "from dmagate.host import progress; progress.PIPE_INTERVAL = 0"
    ran = dmagate("run -p off -d e1000e -k", "ring.id or memory.unmapped", sabotage=often).exits(0)
    assert sorted(ran.verdicts.values()) == ["exposed", "n/a"]
    assert "running 1 cell: 1/1\n" in ran.stderr


def test_a_crash_exits_3(dmagate):
    ran = dmagate("list", sabotage="import dmagate.scenarios.catalogue as c; c.load = None")
    assert (ran.code, "crashed" in ran.stderr) == (3, True)


def test_a_closed_pipe_is_not_a_failed_gate(dmagate):
    reader, writer = os.pipe()
    os.close(reader)
    assert dmagate("list", stdout=writer).code not in (0, 1)
    os.close(writer)


def test_list_selects_cells(dmagate):
    listed = dmagate("list -d nvme,igb -p", " Strict, off", "-k", "pool.handle and not igb").exits(0).stdout
    assert listed.split() == ["pool.handle.off.nvme.none", "pool.handle.strict.nvme.intel"]


def test_changed_picks_the_scenarios_that_guard_the_files(dmagate, reference):
    ran = dmagate("run -p off -d nvme --changed README ./mm/dmapool.c").exits(0)
    sweeps = {f"sweep.{name}" for name in ("other-device", "pool", "stale", "unmapped", "window")}
    pools = {"pool.handle", "pool.next-block", "pool.pointer-leak"}
    assert {cell["scenario"] for cell in ran.cells.values()} == pools | sweeps
    dmagate("run --changed fs/ext4/inode.c").exits(4)


def test_a_broken_scenario_is_named_with_its_line(dmagate, tmp_path):
    (tmp_path / "my_attack.py").write_text("\nimport no_such_module\n")
    assert "my_attack.py, line 2" in dmagate("list --attacks .").exits(2).stderr


def test_config_is_what_the_reference_kernel_is_built_from(dmagate, reference):
    wanted = [line for line in dmagate("config").exits(0).stdout.splitlines() if line.startswith("CONFIG_")]
    assert "CONFIG_INTEL_IOMMU=y" in wanted
    assert set(wanted) <= set(reference.kernel.image.with_name("config").read_text().splitlines())


def test_a_cache_that_cannot_be_written_is_named(dmagate):
    assert "DMAGATE_CACHE" in dmagate("run", env={"DMAGATE_CACHE": "/proc/dmagate"}).exits(3).stderr


def test_the_catalogue_page_is_current():
    tool = paths.ROOT / "harness/tools/catalogue_page.py"
    assert subprocess.check_output([sys.executable, tool]) == (paths.ROOT / "docs/catalogue.md").read_bytes()


def test_options_that_select_add_up(dmagate):
    listed = dmagate("list -p strict -p deferred -d igb -d nvme --iommu amd --iommu intel -k pool.handle -k ring.id")
    assert len(listed.exits(0).stdout.split()) == 2**4


def test_kernel_arguments_add_up_and_a_waiver_does_not_excuse_them(dmagate, reference, tmp_path):
    (tmp_path / "w.toml").write_text('[[waiver]]\ncell = "window.*"\nreason = "known"')
    words = "run -j1 -p strict -d nvme -k window.read --append iommu.strict=0 --append loglevel=7 --waivers w.toml"
    ran = dmagate(words, "--seed", 1, "--seed", 2).exits(1)
    assert "no waiver covers a failed boot or read-back" in ran.stdout
    assert "--seed was given 2 times" in ran.stderr
    assert "drivers/nvme/host/" in ran.cell["guards"]


@pytest.mark.parametrize("text", ["-- iommu.strict=0", 'a="b iommu.strict=0', "a\N{NO-BREAK SPACE}b", "a\udcff"])
def test_arguments_that_the_kernel_would_not_see_are_refused(text):
    assert cmdline.joined(['a="b -- c"', "d\ne"]) == 'a="b -- c" d\ne'
    with pytest.raises(UsageError, match="--append has"):
        cmdline.joined([text])


@pytest.mark.parametrize("command", ["run -k window.read", "shell", "audit", "bench nvme"])
def test_a_command_line_that_the_kernel_would_cut_is_refused(dmagate, reference, command):
    assert "too long" in dmagate(f"{command} -p strict -d nvme --append", "x" * 2100).exits(2).stderr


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


@pytest.mark.parametrize("text", ["import sys; sys.exit(0)", "import os; os._exit(0)", "while True: pass"])
def test_a_scenario_that_ends_or_hangs_as_it_is_imported(dmagate, tmp_path, text):
    (tmp_path / "my_attack.py").write_text(text)
    assert "my_attack.py" in dmagate("run --timeout 1 --attacks .").exits(2).stderr


def test_a_trial_cannot_end_the_run(dmagate, reference):
    folder = dmagate.attacks("my_own", "import os\nos._exit(0)")
    assert "os._exit(0)" in dmagate("run -j1 -p strict -d nvme -k my. --attacks", folder).exits(3).cell["reason"]


def test_a_named_protection_that_the_kernel_lacks(dmagate, reference, tmp_path):
    config = reference.kernel.image.with_name("config").read_text()
    (tmp_path / ".config").write_text(config.replace("CONFIG_INTEL_IOMMU=y", ""))
    ran = dmagate("run -j1 -p off,strict -d nvme -k window.read --kernel .config --kernel", reference.kernel.image)
    assert "every cell of the protection strict is n/a: the kernel lacks CONFIG_INTEL_IOMMU" in ran.exits(3).stdout


@pytest.mark.parametrize(
    ("path", "device"),
    [
        ("drivers/virtio/virtio_ring.c", "virtio-net"),
        ("/src/linux/drivers/nvme", "nvme"),
        ("a\nblock/blk-mq.c", "nvme"),
    ],
)
def test_a_change_to_a_driver_picks_every_scenario_on_its_device(dmagate, reference, path, device):
    planned = dmagate("run -p strict --shard 999/999 --changed", path).exits(0).results["plan"]["cells"]
    assert {f"{name}.strict.{device}.intel" for name in catalogue.load()} <= set(planned)
    assert "window.read.strict.e1000e.intel" not in planned


def test_the_files_to_look_at_fit_the_device():
    files = ["mm/dmapool.c", "drivers/nvme/host/pci.c", "drivers/net/ethernet/intel/", "net/core/skbuff.c"]
    assert guards.on_device(files, "igb", BUILT_IN) == [
        "mm/dmapool.c",
        "net/core/skbuff.c",
        "drivers/net/ethernet/intel/igb/",
    ]
    assert guards.on_device(files, "nvme", BUILT_IN) == [
        "mm/dmapool.c",
        "drivers/nvme/host/pci.c",
        "drivers/nvme/common/",
    ]


def test_run_records_the_shipped_waivers_beside_the_users(dmagate, reference, tmp_path):
    for name in ("shipped", "own"):
        (tmp_path / name).write_text(f'[[waiver]]\ncell = "pool.*"\nreason = "{name}"')
    sabotage = "import dmagate.gate.waivers as w; w.SHIPPED = w.Path('shipped')"
    ran = dmagate("run --shard 9999/9999 --waivers own", sabotage=sabotage).exits(0)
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
