"""Misses in an IOTLB of fixed capacity, after Ellmann's slides on hardware isolation (TU Munich, 2020)."""

from collections.abc import Sequence

from dmagate.bench.network import SAMPLE, WARM_UP
from dmagate.bench.pair import Pair
from dmagate.devices.reach import reach_map
from dmagate.errors import NotApplicable
from dmagate.machine.spec import DUT, PEER, Slot

RINGS = (64, 128, 256, 512, 1024)
SMALL_RINGS, SMALL_BURST = (64, 112, 128, 256), 12 << 10
NEIGHBOURS = (0, 1, 2)  # streams on the second NIC
POOL_RING = 2048  # leaves DAMN with far more idle chunks than a small ring needs
FRAME = 1500


def _resize(pair: Pair, ring: int) -> None:
    if pair.link.table.model not in ("e1000e", "igb"):
        raise NotApplicable(f"{pair.link.table.name}'s ring cannot be resized")
    pair.guest.agent.shell(f"ethtool -G {DUT.id} rx {ring} || [ $? = 80 ]")  # 80: it has that size
    pair.link.await_traffic()


def misses(pair: Pair, workload: str, ring: int = 256, slots: Sequence[Slot] = (DUT,)) -> None:
    _resize(pair, ring)
    with pair.streams(["rx"] * len(slots), slots=slots):
        pair.warm_up(max(WARM_UP, ring * FRAME * 1.2))
        pair.meter.measure(f"iotlb.{workload}", pair.turn, SAMPLE / 2, only="iotlb")


def rings(pair: Pair, name: str) -> None:
    for ring in RINGS:
        misses(pair, f"{name}.{ring}", ring)


def reuse(pair: Pair, name: str) -> None:
    _resize(pair, POOL_RING)
    misses(pair, name, RINGS[0])


def addresses(pair: Pair, name: str) -> None:
    misses(pair, name)
    widest = max(way.address for way in reach_map(pair.guest.observer, DUT.id))
    pair.meter.note(f"iotlb.{name}", "address_bits", widest.bit_length(), "bits")


def _connect_second_nic(pair: Pair) -> None:
    for guest in (pair.guest, pair.peer):
        guest.peer.set_mtu(1500)
    pair.take_other_end(PEER)


def sharing(pair: Pair) -> None:
    """One ring fits the IOTLB, and two do not. The figure is the first NIC's misses over the packets of both."""
    misses(pair, "one-device")
    _connect_second_nic(pair)
    misses(pair, "two-devices", slots=(DUT, PEER))


def _curves(pair: Pair, workload: str, ring: int, slots: Sequence[Slot] = (DUT,)) -> None:
    """A forwarder frees each buffer at once. A large burst would add its own pages to the ring's."""
    _resize(pair, ring)
    with pair.streams(["rx"] * len(slots), slots=slots):
        pair.warm_up(WARM_UP / 2)  # which also opens the window
        with pair.bursts_of(SMALL_BURST):
            pair.meter.measure(f"iotlb.{workload}", pair.turn, ring * FRAME * 2 * len(slots), only=())


def rates_by_ring(pair: Pair, name: str) -> None:
    for ring in SMALL_RINGS:
        _curves(pair, f"rate.{name}.{ring}", ring)


def rate_of_reuse(pair: Pair, name: str) -> None:
    """After `reuse`, which fills the pool."""
    _curves(pair, f"reuse.{name}", RINGS[0])


def neighbours(pair: Pair) -> None:
    """The first NIC's ring fits the IOTLB, so each of its misses is the second one's doing."""
    _connect_second_nic(pair)
    for streams in NEIGHBOURS:
        _curves(pair, f"neighbour.{streams}", RINGS[0], (DUT, *[PEER] * streams))
