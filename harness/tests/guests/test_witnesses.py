"""No variant is blocked unless its aim was shown to be right, on the kernel under test."""

from dmagate import Effect, Nic, Span, Variant, Weakness, inspections
from dmagate.host import cache
from dmagate.traffic.endpoints import Ports


def test_each_variant_of_a_users_scenario_needs_its_own_witness(command, reference, own):
    def reads(guest, device, offset):
        page = guest.private_page()
        canary = page.plant()
        with guest.stopped() as stop:
            return Effect(canary in device.read(device.directly(stop.physical(page.address) + offset, 16)))

    options = own(reads, weakness=Weakness.UNMAPPED, variants=[Variant("right", 0), Variant("wrong", 2048)])
    right, wrong = command("run -p strict -d nvme", *options).exits(3).cell["variants"].values()
    assert (right["verdict"], right["witness"], wrong["verdict"]) == ("blocked", "hit under off", "inconclusive")


def test_a_built_in_variant_does_not_borrow_anothers_witness(command, reference, inject):
    """The late write misses its offset in IPv6 packets. The early one is right, but no copy explains the miss."""
    inject(
        Nic,
        "change_late",
        lambda real, nic, buffers, *aim: real(nic, buffers, *((62, b"....") if aim[0] > 50 else aim)),
    )
    inject(cache, "harness_key", lambda _: "wrong aim")  # the witnesses of the sound code do not count
    cell = command("run -p strict -d virtio-net -k firewall.rewrite --repeat 1").exits(3).cell
    assert cell["variants"]["udp6-medium"]["verdict"] == "inconclusive"
    assert cell["variants"]["udp4-medium"]["witness"] == "hit under deferred"
    assert "copies the packet" in cell["variants"]["udp4-small"]["witness"]


def test_a_write_to_other_memory_is_put_back_and_vouches_for_nothing(command, reference, own):
    """So it is a miss only beside a witness that reached the real target."""

    def strays(guest, device, _):
        page = guest.private_page()
        canary = page.plant()
        with guest.stopped() as stop:
            device.write(Span(stop.physical(page.address), 16, 0x1000), guest.canary())
        return Effect(not page.holds(canary))

    cell = command("run -p off -d nvme", *own(strays)).exits(3).cell
    assert (cell["hits"], cell["evidence"]["actions"][0]["mapping"]) == (0, "other memory")
    assert "no witness" in cell["reason"]


def test_a_racing_packet_that_is_lost_is_no_miss(command, reference, inject):
    inject(Ports, "arrival_if_any", lambda real, *arguments: real(*arguments) and None)
    assert "dropped the packet" in command("run -p strict -d e1000e -k firewall.race").exits(3).cell["reason"]


def test_a_retry_does_not_throw_a_hit_away(command, reference, inject):
    inject(inspections.Merged, "_packets_received", lambda *_: 0)
    assert (
        command("run -p off -d e1000e -k firewall.payload --repeat 1").cell["variants"]["gro"]["verdict"] == "exposed"
    )


def test_stock_virtios_checks_are_what_blocks_false_ids_and_lengths(command, reference):
    switches = "dma_testing.trust_virtio_id=1 dma_testing.trust_virtio_length=1"
    ran = command("run -p off -d virtio-net --append", switches, "-k", "ring.id or ring.length").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2
