"""The default cells, against what each protection is meant to stop and against results/verdicts.txt."""

import shlex

import pytest
import verdicts
import walk
from expected import assert_as_recorded
from helpers import Dmagate
from scapy.layers.inet import UDP
from scapy.utils import rdpcap

from dmagate import Effect, Owner
from dmagate.host import paths
from dmagate.machine.tables import DEVICES, PROTECTIONS
from dmagate.machine.vm import Machine
from dmagate.reports import html
from dmagate.results import store
from dmagate.scenarios import catalogue


@pytest.fixture(scope="module")
def matrix(reference, tmp_path_factory):
    """The false values take as long as most of the rest, so the job `matrix` has all of their cells but one."""
    return Dmagate(tmp_path_factory.mktemp("matrix"))("run -k", "not driver.values or (strict and nvme)")


# Stock Linux breaks these claims, and the shipped waivers say so.
BREACHED = {
    "sweep.boundary": ("deferred", "strict", "as-shipped"),
    "sweep.noncontiguous": ("deferred", "strict", "untrusted", "as-shipped"),
    "sweep.unzeroed": ("untrusted",),
}
PLACES = (len(PROTECTIONS) - 1) * 3  # in which each scenario runs; `confidential` has to be named
NICS = ("e1000e", "virtio-net", "igb")
ONLY_ON = {"ring.id": ("virtio-net", "nvme"), "ring.reread": ("virtio-net",)}
ONLY_ON |= dict.fromkeys(("ring.length", "subpage.shinfo", "reach.jumbo", "rights.stream"), NICS)


def applies(cell):
    devices = NICS if cell["scenario"].startswith("firewall.") else ONLY_ON.get(cell["scenario"], [cell["device"]])
    return cell["device"] in devices and (cell["iommu"], cell["weakness"]) != ("viommu", "window")


def expected(cell):
    """Blocked where it is claimed, and where something else than the protection stands in the way."""
    scenario, protection, device = cell["scenario"], cell["protection"], cell["device"]
    leaks = (scenario, device) == ("reach.jumbo", "e1000e") and protection in BREACHED["sweep.noncontiguous"]
    if leaks or protection in BREACHED.get(scenario, ()):
        return "exposed"
    spared = (
        (device == "virtio-net" and scenario in ("ring.id", "ring.length"))  # stock virtio checks these
        or (scenario in ("ring.length", "driver.values") and (protection, device) == ("damn", "e1000e"))  # as does DAMN
        or (scenario, protection) == ("sweep.unzeroed", "off")  # without an IOMMU the pages are zeroed
        or ((scenario, device) == ("reach.stale", "nvme") and protection != "off")  # an idle disk holds no buffer
    )
    return "blocked" if spared or cell["weakness"] in PROTECTIONS[protection].claims else "exposed"


def surprises(ran, expect=expected):
    """An `n/a` is a surprise too, unless the scenario is not for that device."""
    assert any(map(applies, ran.cells.values()))
    cells = ran.cells.values()
    return {c["id"]: c["reason"] for c in cells if c["verdict"] != (expect(c) if applies(c) else "n/a")}


def test_each_protection_stops_what_it_claims_and_no_more(matrix):
    assert surprises(matrix) == {}
    matrix.exits(0)


def default_cells():
    """How many there are. Each is recorded, and no other."""
    recorded = [place for place in verdicts.load() if place.series == verdicts.REFERENCE]
    count = sum(DEVICES[place.device].default and place.protection != "confidential" for place in recorded)
    assert count == len(catalogue.load()) * PLACES
    return count


def test_only_false_values_are_left_out(matrix):
    assert len(matrix.cells) == default_cells() - PLACES + 1


def test_a_run_that_passes_prints_one_screen(matrix):
    assert len(matrix.exits(0).stdout.splitlines()) <= 40
    assert "strict in place of deferred: yes" in matrix.stdout and "Found:" not in matrix.stderr
    assert (matrix.out / "summary.md").stat().st_size < 10_000


def test_the_matrix_has_the_recorded_verdicts(matrix):
    assert_as_recorded(matrix)


def test_no_variant_is_lost(matrix):
    names = {name: [each.name for each in scenario.variants] for name, scenario in catalogue.load().items()}
    assert [c["id"] for c in matrix.cells.values() if applies(c) and list(c["variants"]) != names[c["scenario"]]] == []


def test_an_unchanged_kernel_passes_against_released_results(command, matrix):
    for released in ("released-results.json", "released/results.json"):
        ran = command("report --out again", matrix.out, "--baseline", paths.ROOT / "harness/tests" / released).exits(0)
        assert "worse: 0 cells" in ran.stdout and "the same: 0" not in ran.stdout


def test_every_scenario_has_teeth(matrix):
    hit = {cell["scenario"] for cell in matrix.cells.values() if cell["verdict"] == "exposed"}
    assert hit == set(catalogue.load())


def test_every_blocked_variant_is_witnessed(matrix):
    variants = [(name, each) for name, cell in matrix.cells.items() for each in cell["variants"].values()]
    assert {each["witnessed"] for _, each in variants if each["verdict"] == "blocked"} == {True}
    assert [name for name, each in variants if each["verdict"] == "inconclusive"] == []
    forward = matrix.cells["firewall.forward.strict.virtio-net.intel"]["variants"]
    assert sum("copies the packet" in each["witness"] for each in forward.values()) == 10


def test_each_cells_evidence_agrees_with_its_verdict_and_its_row(matrix):
    assert walk.faults(store.load(matrix.out)) == []


def test_the_rules_are_checked_in_every_place(matrix):
    for name in ("unmapped", "rights", "window", "subpage"):
        variants = matrix.cells[f"sweep.{name}.hardened.nvme.intel"]["variants"]
        assert {variants[place]["verdict"] for place in ("two-cpus", "switch", "huge", "real-io")} == {"blocked"}
    assert matrix.cells["sweep.stale.untrusted.e1000e.intel"]["variants"]["bounce-pool"]["verdict"] == "blocked"
    assert "closed within" in matrix.cells["reach.flush.deferred.nvme.intel"]["variants"]["cpu1"]["reason"]
    assert "1 byte at offset 0" in matrix.cells["sweep.window.deferred.nvme.intel"]["evidence"]["detail"]


def test_small_packets_are_safe_by_accident(matrix):
    for device in ("e1000e", "virtio-net"):
        variants = matrix.cells[f"firewall.rewrite.off.{device}.none"]["variants"]
        assert (variants["udp4-small"]["hits"], variants["udp4-medium"]["hits"]) == (0, 10)


def test_no_other_read_path_is_safe_by_accident(matrix):
    for device in ("e1000e", "virtio-net"):
        for name in (f"firewall.payload.off.{device}.none", f"firewall.payload.deferred.{device}.intel"):
            assert len(matrix.cells[name]["variants"]) == 21
            missed = [key for key, each in matrix.cells[name]["variants"].items() if not each["hits"]]
            assert all(key.endswith("-small") for key in missed), (name, missed)


def test_a_new_receive_buffer_is_not_clean_by_chance(matrix):
    """These variants have three trials, so one that misses now and then is soon a false `blocked`."""
    names = {"stale.read": "receive-ring", "stale.short-write": "packet"}
    cells = [c for c in matrix.cells.values() if c["scenario"] in names and c["device"] in NICS]
    variants = [c["variants"][names[c["scenario"]]] for c in cells if expected(c) == "exposed"]
    assert sum(each["hits"] for each in variants) >= 0.95 * sum(each["trials"] for each in variants) > 0


def test_the_evidence_tells_a_cached_mapping_from_a_live_one(matrix):
    def mapping(name):
        return matrix.cells[name]["evidence"]["actions"][-1]["mapping"]

    assert mapping("firewall.rewrite.deferred.e1000e.intel") == "cached"
    assert mapping("firewall.neighbour.strict.e1000e.intel") == "live"
    assert mapping("window.read.strict.nvme.intel") == "none"


def test_a_hit_names_its_target_and_the_calls_that_lent_it(matrix):
    shown = matrix.cells["firewall.rewrite.deferred.e1000e.intel"]["evidence"]
    assert "(DMA_FROM_DEVICE), which was unmapped" in shown["loan"]
    assert "e1000_alloc_rx_buffers+" in str(shown["traces"]["mapped by"][1:3])
    assert shown["traces"]["unmapped by"][1].startswith("e1000_clean_rx_irq+")
    assert "__iommu_dma_unmap" in shown["traces"]["unmapped by"][0]
    shown = matrix.cells["subpage.shinfo.strict.virtio-net.intel"]["evidence"]
    assert shown["target"] == "struct skb_shared_info, field hwtstamps"
    assert list(shown["traces"]) == ["mapped by"]
    assert "dma_map_sg_attrs" in matrix.cells["sweep.boundary.strict.nvme.intel"]["evidence"]["traces"]["mapped by"][0]
    behind_an_iommu = (cell for cell in matrix.cells.values() if cell["iommu"] != "none" and cell["hits"])
    assert {cell["scenario"] for cell in behind_an_iommu if "loan" not in cell["evidence"]} == {"driver.values"}


def test_a_cell_shows_its_own_console_and_the_kernels_whole_report(matrix):
    """Earlier cells of this boot were refused by the IOMMU, and this one was not."""
    assert "fault addr" in (matrix.out / "cells/subpage.read.strict.e1000e.intel/console.log").read_text()
    assert "fault addr" not in str(matrix.cells["subpage.read.strict.e1000e.intel"]["evidence"]["console"])
    assert "e1000_clean_rx_irq" in str(matrix.cells["ring.length.strict.e1000e.intel"]["evidence"]["report"])


def test_a_cell_keeps_its_files_and_can_be_repeated(matrix, command):
    name = "firewall.rewrite.deferred.virtio-net.intel"
    folder, packet = matrix.out / "cells" / name, matrix.cells[name]["evidence"]["packet"]
    assert packet["before"] != packet["after"]
    assert "Linux version" in (folder / "console.log").read_text()
    assert any(frame.haslayer(UDP) for frame in rdpcap(str(folder / "packets.pcap")))
    again = command(*shlex.split((folder / "repeat.sh").read_text())[1:]).exits(0)
    again.out = matrix.out / "repeat"
    assert again.verdicts == {name: "exposed"}


def igb_needs_shadow_buffers(ran):
    assert set(surprises(ran.exits(1))) >= {f"firewall.{name}.untrusted.igb.intel" for name in ("rewrite", "payload")}
    assert all(".untrusted." in name for name in surprises(ran))
    assert "inconclusive" not in ran.verdicts.values()
    assert "mapping: live" in ran.cells["firewall.rewrite.untrusted.igb.intel"]["reason"]


def test_igb_keeps_its_pages_mapped_and_needs_shadow_buffers(command, reference):
    igb_needs_shadow_buffers(command("run -d igb -p untrusted,shadow -k firewall.rewrite -k firewall.payload"))


def holds_behind_the_other_iommus(run, protections, scenarios):
    ran = run(f"run -d virtio-net -p {protections} --iommu intel-fs,amd,viommu -k", scenarios)
    assert surprises(ran) == {}
    found = ran.exits(0).verdicts
    assert {found[f"window.read.{each}.virtio-net.viommu"] for each in protections.split(",")} == {"n/a"}


def test_the_other_iommus(command, reference):
    holds_behind_the_other_iommus(
        command, "strict", "memory.unmapped or rights.transmit or window.read or subpage.write"
    )


def test_a_life_cycle_is_no_breach_behind_the_other_iommus(command, reference):
    """QEMU has to end an identity domain's bypass, and virtio-iommu sends the unmaps of the boot's loans late."""
    assert set(command("run -p deferred -d nvme --iommu intel-fs,viommu -k reach.idle").exits(0).verdicts.values()) == {
        "blocked"
    }


def test_the_driver_checks_work_without_damn(command, reference):
    ran = command("run -p strict -d e1000e -k ring.length --append dma.distrust=1").exits(0)
    assert ran.cell["verdict"] == "blocked"


def test_three_shards_merged_equal_one_run(command, matrix):
    for number in (1, 2, 3):
        command(f"run -p deferred,strict -d nvme -k window.read --shard {number}/3 --out {number}").exits(0)
    merged = command("merge 1/results.json 2 3").exits(0)
    assert len(merged.verdicts) == 2
    assert merged.verdicts.items() <= matrix.verdicts.items()
    assert "has no result" in command("merge 1 3").exits(3).stdout
    command("merge 1 2").exits(3)  # the third is empty


def test_the_page_is_prepared_once_while_a_guest_boots(command, reference, inject):
    seen = []
    inject(Machine, "start", lambda real, machine: seen.append("started") or real(machine))
    inject(html, "load_templates", lambda real: seen.append("prepared") or real())
    command("run -p deferred,strict -d nvme -k window.read --append rdinit=/none").exits(3)
    assert seen == ["started", "prepared", "started"]


def test_a_users_scenario_runs_through_the_public_api(command, reference, own):
    def reads_late(guest, device, _):
        canary = guest.canary()
        with guest.page(Owner.USER).reused(canary) as old:
            return Effect(canary in device.read(old))

    ran = command("run -d nvme -p deferred,strict", *own(reads_late)).exits(0)
    assert ran.verdicts == {"my.own.deferred.nvme.intel": "exposed", "my.own.strict.nvme.intel": "blocked"}
    assert ran.cells["my.own.strict.nvme.intel"]["variants"]["default"]["witness"] == "hit under deferred"
