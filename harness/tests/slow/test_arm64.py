"""arm64 guests, which need another QEMU and a cross compiler."""

import gzip
import re
from functools import cache

import pytest
from expected import lacking
from guests.test_channels import an_unread_console_stalls_nothing
from guests.test_sabotage import edit_qemus_arguments
from helpers import VALUES_ONCE, Dmagate, as_options, debian_arm64
from quick.test_api import SCENARIO
from quick.test_arm64 import zboot

from dmagate.cli.common import prepare
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES
from dmagate.scenarios import catalogue
from mutants import arm64_kernel
from mutants.judging import Fate, Judge, stages_of

FLAVOURS = ("arm64", "arm64-16k")
WINDOW = "run -j1 -p deferred -d nvme -k window.read"


def debian(flavour="arm64"):
    return as_options(*debian_arm64(flavour))


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    @cache
    def whole(flavour):
        dmagate = Dmagate(tmp_path_factory.mktemp(flavour))
        return dmagate("run -k", VALUES_ONCE, *debian(flavour))

    return whole


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_whole_matrix_is_judged(matrix, flavour):
    ran = matrix(flavour).exits(0)
    assert lacking(ran) == {}
    assert ran.results["kernel"]["architecture"] == "arm64"
    for nic in ("e1000e", "virtio-net"):
        boots = (f"off.{nic}.none", f"deferred.{nic}.smmuv3", f"strict.{nic}.smmuv3")
        assert [ran.verdicts[f"firewall.rewrite.{boot}"] for boot in boots] == ["exposed", "exposed", "blocked"]
    assert {v["verdict"] for v in ran.cells["pool.handle.strict.nvme.smmuv3"]["variants"].values()} == {"exposed"}
    assert all(cell["verdict"] == "n/a" for cell in ran.cells.values() if cell["protection"] == "untrusted")


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_finding_has_its_call_traces(matrix, flavour):
    traces = matrix(flavour).cells["firewall.rewrite.deferred.e1000e.smmuv3"]["evidence"]["traces"]
    assert "arm_smmu_map_pages" in traces["mapped by"][0]
    assert traces["unmapped by"][1].startswith("e1000_clean_rx_irq+")
    assert any(frame.startswith("net_rx_action+") for frame in traces["unmapped by"])


def test_the_device_reaches_across_16_kib(matrix):
    for name, device in (("read", "nvme"), ("write", "nvme"), ("write", "e1000e")):
        cell = matrix("arm64-16k").cells[f"subpage.{name}.strict.{device}.smmuv3"]
        assert cell["verdict"] == "exposed"
        [action] = cell["evidence"]["actions"]
        if name == "read":
            assert action["length"] == 16384
        else:
            assert int(re.search(r"lies (\d+) bytes", cell["evidence"]["loan"])[1]) > 11 << 10


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_virtio_iommu(dmagate, flavour):
    ran = dmagate("run -p strict -d virtio-net,nvme --iommu viommu", *debian(flavour)).exits(0)
    assert lacking(ran) == {}
    assert ran.verdicts["sweep.unmapped.strict.nvme.viommu"] == "blocked"
    assert ran.verdicts["subpage.read.strict.nvme.viommu"] == "exposed"


def test_a_full_tlb_is_noticed(command, inject):
    edit_qemus_arguments(inject, "iommu", "x-iotlb-size=65536", "x-iotlb-size=256")
    assert "IOTLB" in command("run -p strict -d nvme -k sweep.window", *debian()).exits(3).cell["reason"]


def test_a_bypassed_smmu_is_read_back(dmagate):
    cell = dmagate(WINDOW, "--append", "iommu.passthrough=1", *debian()).exits(3).cell
    assert (cell["mode"], cell["in_force"], cell["evidence"]["read_back"]["qemu"]) == ("off", False, None)


def test_a_zboot_image_boots_without_a_config(dmagate, tmp_path):
    opened = kernel.from_parts(debian_arm64(), ALL_MODULES)
    assert opened.layouts["sk_buff"]["data"] == opened.layouts["sk_buff"]["head"] + 8
    (tmp_path / "vmlinuz.efi").write_bytes(zboot(gzip.compress(opened.image.read_bytes(), 1)))
    ran = dmagate(WINDOW, *as_options("vmlinuz.efi", opened.modules)).exits(0)
    assert (ran.cell["verdict"], lacking(ran)) == ("exposed", {})


def test_a_scenario_written_for_x86_runs(dmagate, tmp_path):
    lines = (line for line in SCENARIO.replace(', "true"', "").splitlines() if '"true"' not in line)
    (tmp_path / "my_own.py").write_text("\n".join(lines).replace(', "__do_sys_sync"', ""))
    (tmp_path / "tool").write_text('#!/bin/sh\necho "[$1]"\nsync\n')
    (tmp_path / "tool").chmod(0o755)
    assert dmagate("run -j1 --attacks . -p off -d nvme -k my.own", *debian()).exits(0).cell["verdict"] == "exposed"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    built = arm64_kernel.build(arm64_kernel.regressions())
    return Judge([built], stages_of(catalogue.load(())), tmp_path_factory.mktemp("mutants"), fail_fast=True)


@pytest.mark.parametrize("regression", arm64_kernel.regressions(), ids=lambda each: each.name)
def test_a_planted_regression_fails_the_gate(judge, regression):
    outcome = judge(regression)
    print(outcome.why)
    assert outcome.fate is Fate.CAUGHT, outcome.why


def test_arm64s_console_stalls_nothing():
    an_unread_console_stalls_nothing(prepare(debian_arm64()), "ttyAMA0")
