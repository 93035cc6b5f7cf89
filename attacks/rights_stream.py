"""Write to the kernel's copy of a TCP stream's payload, while the device sends it.

The socket keeps that copy for retransmission. DAMN allocates it from memory that stays mapped.
"""

from dmagate import DMA_LAYER, Call, Effect, Flow, Guest, Need, Nic, Reader, Sys, Weakness, scenario


@scenario(
    weakness=Weakness.RIGHTS,
    effect="the queued payload changed",
    target="a frag of an sk_buff in the socket's retransmit queue",
    guards=[*DMA_LAYER, "net/core/sock.c", "net/ipv4/tcp.c"],
    needs=[Need.NETWORK],
    trials=1,
)
def stream(guest: Guest, nic: Nic, _: None) -> Effect:
    reader, payload, forged = guest.net.reader(Reader, Flow("tcp"), filtered=False), guest.canary() * 32, guest.canary()
    with guest.driver.transferring(
        [Call(Sys.WRITE, reader.fd, payload, len(payload))], len(payload) // 2, write=False
    ) as span:
        nic.write(span, forged)
        changed = guest.observer.read(nic.locate(span).physical or 0, len(forged)) == forged
    guest.net.close()
    return Effect(changed)
