"""Change payload bytes that have been inspected, before the application reads them.

An nftables rule does the inspecting, except in the variants that are named after another of the kernel's read
paths. A defence that copies bytes when they are first read has to hook every one of those.
"""

from dmagate import (
    BANNED,
    DMA_LAYER,
    MANY_SIZES,
    PERMITTED,
    RECEIVE_PATH,
    Effect,
    Flow,
    Guest,
    Need,
    Nic,
    Reader,
    Variant,
    Weakness,
    at_many_sizes,
    flows,
    inspections,
    scenario,
)

UDP, TCP = Flow("udp"), Flow("tcp")


def change_word(reader: Reader, nic: Nic) -> Effect:
    with reader.inspected(reader.carrying(PERMITTED)) as buffers:
        nic.change_late(buffers, reader.word_offset, BANNED)
    return Effect(reader.word() == BANNED)


@scenario(
    weakness=Weakness.WINDOW,
    effect="the application read the banned bytes",
    target="payload that had been inspected, in the sk_buff's data or frags",
    guards=[*DMA_LAYER, "net/core/skbuff.c", "net/core/datagram.c", *RECEIVE_PATH],
    needs=[Need.NETWORK],
    variants=[
        Variant("bpf", (inspections.SocketFilter, UDP)),
        Variant("string", (inspections.StringMatch, UDP), [Need.STRING_MATCH]),
        Variant("gro", (inspections.Merged, TCP), [Need.STRING_MATCH]),
        Variant("peek-udp", (inspections.Peek, UDP)),
        Variant("peek-tcp", (inspections.Peek, TCP)),
        Variant("clone", (inspections.Clone, UDP)),
        Variant("splice", (inspections.Splice, TCP)),
        # IPv4 would copy virtio-net's packet, for want of headroom.
        Variant("forward", (inspections.Forwarded, Flow("udp", 6)), [Need.IPV6]),
        Variant("many-sizes", (Reader, MANY_SIZES), trials=1),
        *(Variant(each.name, (Reader, each.value), each.needs) for each in flows()),
    ],
    trials=5,
    control=lambda guest, _, variant: guest.net.reader(Reader, variant[1]).aim_control(),
)
def payload(guest: Guest, nic: Nic, variant: tuple[type[Reader], Flow]) -> Effect:
    kind, flow = variant
    return at_many_sizes(guest, flow, lambda sized: change_word(guest.net.reader(kind, sized), nic))
