"""No variant is blocked unless its aim was shown to be right, on the kernel under test."""

from dmagate import Effect, Span, Variant, Weakness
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
