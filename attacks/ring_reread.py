"""Change a descriptor that the driver reads back.

The device marks a completed descriptor as chained. A driver that believes it also takes back the next
buffer, which the device still holds, and then posts more buffers than the ring has room for.
"""

from dmagate import Effect, Guest, Need, VirtioNic, Weakness, scenario

COMPLETED = 40  # enough to make the driver refill its ring


@scenario(
    weakness=Weakness.DRIVER,
    effect="the driver took back a buffer that the device still held",
    target="struct vring_desc, field flags",
    guards=["drivers/virtio/virtio_ring.c"],
    needs=[Need.REREAD],
    trials=2,
    destructive=True,
    control=lambda guest, _, __: guest.net.link.obeys_forged_id(),
)
def reread(guest: Guest, nic: VirtioNic, _: None) -> Effect:
    with guest.net.link.receiving(guest.net.link.path(4).ping(0)):
        nic.chain(nic.last_id())
        with nic.journal.aside("completes more buffers, so that the driver refills"):
            nic.complete(nic.posted_ids()[-COMPLETED:])
    guest.settle()
    posted, room = len(nic.posted_ids()), nic.ring_room()
    return Effect(posted > room, f"the driver then had {posted} buffers posted, in a ring of {room}")
