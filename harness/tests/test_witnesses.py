"""No variant is blocked unless its aim was shown to be right, on the kernel under test."""

import shutil

import pytest
from helpers import DEBIAN, debian_package

from dmagate.host import cache, paths

SHINFO = "run -p strict -d virtio-net -k subpage.shinfo"
# Hits under `off` alone.
HIT = """
page = guest.private_page()
canary = page.plant()
with guest.stopped() as stop:
    return Effect(canary in device.read(device.directly(stop.physical(page.address) + offset, 16)))"""


def scenario_file(dmagate, arguments, body=HIT):
    """A user's scenario with a variant that is aimed right, and one that is not."""
    (folder := dmagate.folder / "attacks").mkdir(exist_ok=True)
    lines = "".join(f"\n    {line}" for line in body.strip().splitlines())
    (folder / "my_own.py").write_text(
        "from dmagate import *\n"
        "@scenario(weakness=Weakness.UNMAPPED, effect='it happened', guards=['my/file.c'], trials=2,\n"
        f"          variants=[Variant('right', 0), Variant('wrong', 2048)], {arguments})\n"
        f"def attack(guest, device, offset):{lines}\n"
    )
    return "run -j1 -p strict -d nvme -k my. --attacks", folder


def test_a_users_scenario_without_controls_needs_only_one_witness(dmagate, reference):
    variants = dmagate(*scenario_file(dmagate, "")).exits(0).cell["variants"]
    assert {name: (each["verdict"], each["witnessed"]) for name, each in variants.items()} == {
        "right": ("blocked", True),
        "wrong": ("blocked", False),
    }


def test_a_variant_whose_control_fails_is_inconclusive(dmagate, reference):
    control = "control=lambda guest, device, _: Effect(not device.read(Span(0, 1)))"
    cell = dmagate(*scenario_file(dmagate, control)).exits(3).cell
    assert [each["verdict"] for each in cell["variants"].values()] == ["blocked", "inconclusive"]
    assert "aim control failed" in cell["reason"]


def test_a_built_in_variant_does_not_borrow_anothers_witness(dmagate, reference):
    """The late write misses its offset in IPv6 packets. The early one is right, but no copy explains the miss."""
    sabotage = """
from dmagate import Nic
late = Nic.change_late
Nic.change_late = lambda self, buffers, *aim: late(self, buffers, *((62, b"....") if aim[0] > 50 else aim))
import dmagate.host.cache as c; c.harness_key = lambda: "wrong aim\""""
    cell = dmagate("run -j1 -p strict -d virtio-net -k firewall.rewrite --repeat 1", sabotage=sabotage).exits(3).cell
    assert cell["variants"]["udp6-medium"]["verdict"] == "inconclusive"
    assert cell["variants"]["udp4-medium"]["witness"] == "hit under off"
    assert "copies the packet" in cell["variants"]["udp4-small"]["witness"]


def test_too_few_trials_are_never_blocked(dmagate, reference):
    assert dmagate(SHINFO, "--repeat", 1).exits(0).cell["verdict"] == "exposed"
    assert dmagate("run -p strict -d nvme -k window.read --repeat 1").exits(0).cell["trials"] == 2
    words = scenario_file(dmagate, "", "offset = 2048 * (guest.trial == 0)" + HIT)
    assert "too few" in dmagate(*words, "--repeat", 1).exits(3).cell["reason"]


def test_a_write_to_other_memory_is_put_back_and_vouches_for_nothing(dmagate, reference):
    """So it is a miss only beside a witness that reached the real target."""
    body = """
page = guest.private_page()
canary = page.plant()
with guest.stopped() as stop:
    device.write(Span(stop.physical(page.address), 16, 0x1000), guest.canary())
return Effect(not page.holds(canary))"""
    cell = dmagate("run -p off -d nvme -k my. --attacks", dmagate.attacks("my_own", body)).exits(3).cell
    assert (cell["hits"], cell["evidence"]["actions"][0]["mapping"]) == (0, "other memory")
    assert "no witness" in cell["reason"]


def test_a_racing_packet_that_is_lost_is_no_miss(dmagate, reference):
    lose = """
from dmagate.traffic.endpoints import Ports
arrival = Ports.arrival_if_any
Ports.arrival_if_any = lambda *arguments: arrival(*arguments) and None"""
    cell = dmagate("run -j1 -p strict -d e1000e -k firewall.race", sabotage=lose).exits(3).cell
    assert "dropped the packet" in cell["reason"]


def test_a_late_not_applicable_erases_no_hit(dmagate, reference):
    sabotage = """
from dmagate import Guest, NotApplicable
check, calls = Guest.check, []
def closing(self):
    if calls:
        raise NotApplicable("the driver has gone")
    calls.append(check(self))
Guest.check = closing"""
    words = "run -j1 -p strict -d nvme -k window.read"
    assert dmagate(words, "--append", "iommu.strict=0", sabotage=sabotage).exits(1).cell["hits"]
    assert "the driver has gone" in dmagate(words, sabotage=sabotage).exits(3).cell["reason"]


def test_a_retry_does_not_throw_a_hit_away(dmagate, reference):
    never_merged = """
from dmagate import inspections
inspections.Merged._packets_received = lambda self: 0"""
    ran = dmagate("run -j1 -p off -d e1000e -k firewall.payload --repeat 1", sabotage=never_merged)
    assert ran.cell["variants"]["gro"]["verdict"] == "exposed"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("while True:\n    try: guest.settle()\n    except Exception: pass", "did not end within 8 s"),
        ("raise SystemExit(0)", "SystemExit"),
        ("return Effect(True)", "made no attempt"),
    ],
    ids=["loop", "exit", "no-attempt"],
)
def test_a_scenario_that_does_not_end_properly(dmagate, reference, body, reason):
    limits = "from dmagate.cell import trial; trial.STEPS = 2"
    words = "run -j1 --timeout 4 -p strict -d nvme -k my. --attacks"
    assert reason in dmagate(words, dmagate.attacks("my_own", body), sabotage=limits).exits(3).cell["reason"]


def test_stock_virtios_checks_are_what_blocks_false_ids_and_lengths(dmagate, reference):
    switches = "dma_testing.trust_virtio_id=1 dma_testing.trust_virtio_length=1"
    ran = dmagate("run -p off -d virtio-net --append", switches, "-k", "ring.id or ring.length").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2


@pytest.mark.slow
def test_a_users_kernel_is_its_own_witness_and_builds_no_other(dmagate, reference, tmp_path):
    """On 6.1 a free block holds no handle, and Debian zeroes new pages."""
    for entry in (reference.qemu.parent, *cache.root().glob("sources/qemu-*/")):
        shutil.copytree(entry, tmp_path / "cache" / entry.relative_to(cache.root()))
    words = "run -p strict -d nvme --kernel", debian_package(DEBIAN["6.1"]), "-k", "pool.handle or stale.read"
    ran = dmagate(*words, env={"DMAGATE_CACHE": tmp_path / "cache"}).exits(0)
    assert not list(tmp_path.glob("cache/*linux*")) + list(tmp_path.glob("cache/*/linux*"))
    stale, handle = (ran.cells[f"{name}.strict.nvme.intel"] for name in ("stale.read", "pool.handle"))
    assert (stale["verdict"], stale["evidence"]["witness"]["release"]) == ("blocked", ran.results["kernel"]["release"])
    assert (handle["verdict"], handle["variants"]["prp-pool"]["no_target"]) == ("n/a", True)


def test_an_unchanged_kernel_passes_against_released_results(dmagate, reference):
    released = paths.ROOT / "harness/tests/released-results.json"
    ran = dmagate("run -p strict -d virtio-net -k", "forward or ring. or pool. or flush", "--baseline", released)
    assert "compared 7 cells" in ran.exits(0).stdout
