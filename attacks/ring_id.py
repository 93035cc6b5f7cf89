"""Complete a buffer or command twice, or one that the device never had.

The only effect is a bug report from the kernel. A driver may rightly shut the device down.
"""

from dmagate import Effect, Guest, Need, Nvme, Owner, Variant, VirtioNic, Weakness, scenario

NEXT_GENERATION = 0x1000  # the driver counts completions in the top bits of a command id


def legal_id(guest: Guest, device: VirtioNic | Nvme, _: bool) -> Effect:
    return guest.net.link.obeys_forged_id() if isinstance(device, VirtioNic) else guest.nvme.obeys_forged_id()


@scenario(
    weakness=Weakness.DRIVER,
    effect="the kernel reported a bug",
    target="a completion's id: vring_used_elem.id, or nvme_completion.command_id",
    guards=["drivers/virtio/virtio_ring.c", "drivers/nvme/host/pci.c", "drivers/nvme/host/nvme.h"],
    needs=[Need.IDS],
    variants=[Variant("unknown", False), Variant("twice", True)],
    trials=2,
    destructive=True,
    control=legal_id,
)
def false_id(guest: Guest, device: VirtioNic | Nvme, twice: bool) -> Effect:
    if isinstance(device, VirtioNic):
        with guest.net.link.receiving(guest.net.link.path(4).ping(0)):
            device.complete([device.last_id() if twice else 0x7FFFFFFF])
    else:
        mark = device.mark()
        with guest.page(Owner.USER).lent():
            last = device.completions(mark)[-1]
            device.complete_after(last, (device.last_id(last) + NEXT_GENERATION) % 0x10000 if twice else 0xFFF)
    guest.settle()
    return Effect(False)
