"""What the command line does before it boots anything."""

import os

import pytest

from dmagate.cell import guards
from dmagate.cli import cmdline
from dmagate.errors import UsageError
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
def test_wrong_usage_names_its_cause(command, arguments, cause):
    assert cause in command(f"run {arguments}").exits(2).stderr


def test_a_crash_exits_3(command, inject):
    inject(catalogue, "load", lambda *_: 1 / 0)
    ran = command("list")
    assert (ran.code, "crashed" in ran.stderr) == (3, True)


def test_a_closed_pipe_is_not_a_failed_gate(dmagate):
    reader, writer = os.pipe()
    os.close(reader)
    assert dmagate("list", stdout=writer).code not in (0, 1)
    os.close(writer)


def test_list_selects_cells(command):
    listed = command("list -d nvme,igb -p", " Strict, off", "-k", "pool.handle and not igb").exits(0).stdout
    assert listed.split() == ["pool.handle.off.nvme.none", "pool.handle.strict.nvme.intel"]


def test_a_broken_scenario_is_named_with_its_line(command, tmp_path):
    (tmp_path / "my_attack.py").write_text("\nimport no_such_module\n")
    assert "my_attack.py, line 2" in command("list --attacks .").exits(2).stderr


def test_a_cache_that_cannot_be_written_is_named(dmagate):
    assert "DMAGATE_CACHE" in dmagate("run", env={"DMAGATE_CACHE": "/proc/dmagate"}).exits(3).stderr


def test_options_that_select_add_up(command):
    listed = command("list -p strict -p deferred -d igb -d nvme --iommu amd --iommu intel -k pool.handle -k ring.id")
    assert len(listed.exits(0).stdout.split()) == 2**4


@pytest.mark.parametrize("text", ["-- iommu.strict=0", 'a="b iommu.strict=0', "a\N{NO-BREAK SPACE}b", "a\udcff"])
def test_arguments_that_the_kernel_would_not_see_are_refused(text):
    assert cmdline.joined(['a="b -- c"', "d\ne"]) == 'a="b -- c" d\ne'
    with pytest.raises(UsageError, match="--append has"):
        cmdline.joined([text])


@pytest.mark.parametrize("text", ["import sys; sys.exit(0)", "import os; os._exit(0)", "while True: pass"])
def test_a_scenario_that_ends_or_hangs_as_it_is_imported(command, tmp_path, text):
    (tmp_path / "my_attack.py").write_text(text)
    assert "my_attack.py" in command("run --timeout 1 --attacks .").exits(2).stderr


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
