"""Report false values for all that the driver reads from its device, while it probes and during I/O.

The values lie in registers, configuration space, rings and buffers, and are found by watching the CPU. Each lie is
told in a fork of the guest. A further trial of the scenario tells more of them.
"""

from dmagate import Adversary, Effect, Guest, Need, Weakness, false_values, scenario


@scenario(
    weakness=Weakness.DRIVER,
    effect="the kernel reported a bug, left an object's bounds or misused the DMA API",
    target="each value that the driver reads from its device",
    guards=["drivers/virtio/", "drivers/net/", "drivers/nvme/host/", "drivers/pci/"],
    needs=[Need.FORK],
    trials=1,
)
def values(guest: Guest, device: Adversary, _: None) -> Effect:
    return false_values(guest.driver, guest.trial)
