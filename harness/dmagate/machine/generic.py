"""Works a device's whole table out of its kind, its QEMU model and its driver's name."""

import re
from dataclasses import dataclass
from typing import Any

GENERIC = "generic"
DISK_SIZE = 16 << 20
STAGING_TIME = 0.25  # seconds that a hollow read takes, if the model copies it from a buffer of its own

# Stop points in core code. At the first of them that follows a transfer, the driver has not yet taken its buffer back.
_UNMAPS = ("dma_unmap_page_attrs", "dma_unmap_sg_attrs", "dma_unmap_phys", "dma_iova_destroy")
STOP_POINTS = {
    "network": ("net_rx_action", "__napi_poll", "handle_fasteoi_irq", *_UNMAPS),
    "disk": ("blk_mq_complete_request", "blk_mq_complete_request_remote", "blk_update_request", *_UNMAPS),
    "other": _UNMAPS,
}


@dataclass(frozen=True)
class Medium:
    """What holds the data behind a storage controller."""

    models: str  # a pattern
    device: str  # none if the controller takes the drive itself
    modules: tuple[str, ...] = ()
    staged: bool = False


MEDIA = (
    Medium(r"virtio-blk.*", ""),
    Medium(r"nvme", ""),
    Medium(r".*ahci", "ide-hd,bus={id}.0", ("sd_mod",)),
    Medium(r".*[xeuo]hci\d*", "usb-storage", ("sd_mod", "usb-storage"), staged=True),
    Medium(r"sdhci.*", "sd-card", ("mmc_block",)),
    Medium(r"ufs", "ufs-lu", ("sd_mod",)),
    Medium(r".*", "scsi-hd", ("sd_mod",)),
)
# A user's own come later on the command line, and so count. Without checksum offload, Linux copies all that it sends.
PROPERTIES = {r"virtio-net-pci.*": ",x-soft-csum=on", r"nvme": ",serial=dmagate"}
FAILURES = "inject-error.0.event=none,inject-error.0.iotype=read,inject-error.1.event=none,inject-error.1.iotype=write"
# What a model needs behind it. None of these leads out of QEMU, and a user cannot name another.
BACKENDS = {
    r"virtio-9p-pci.*": (",fsdev={id},mount_tag=dmagate", "-fsdev", "synth,id={id}"),
    r"virtio-serial-pci.*": ("", "-chardev", "echo,id={id}", "-device", "virtserialport,chardev={id},nr=1"),
}
RESERVED = ("id", "bus", "addr", "netdev", "mac", "drive", "driver", "chardev", "fsdev", "romfile")
OF_THE_HOST = ("vfio", "vhost")  # how the names of such models begin


def has_other_rings(model: str, properties: str) -> bool:
    """Than those that dmagate knows of this model. Without the first two properties, virtio bypasses the IOMMU."""
    given = dict(each.partition("=")[::2] for each in properties.split(","))
    on = {name for name, value in given.items() if value in ("on", "yes", "true", "y")}
    return model.startswith("virtio") and ("packed" in on or not {"iommu_platform", "disable-legacy"} <= on)


def _disk(controller: str, medium: Medium) -> list[str]:
    """The node `disk` leads to `real`, until the harness turns it to one that writes nothing, or one that fails."""
    latency = int(STAGING_TIME * 1e9) * medium.staged
    nodes = [
        "file,node-name=real,filename={disk},locking=off",
        f"null-co,node-name=hollow,size={DISK_SIZE},read-zeroes=off,latency-ns={latency}",
        f"blkdebug,node-name=failing,image.driver=null-co,image.size={DISK_SIZE},{FAILURES}",
        "raw,node-name=disk,file=real",
    ]
    devices = [controller, f"{medium.device},drive=disk"] if medium.device else [f"{controller},drive=disk"]
    pairs = [*(("-blockdev", node) for node in nodes), *(("-device", device) for device in devices)]
    return [word for pair in pairs for word in pair]


def table(*, kind: str, qemu: str, driver: str, modules: tuple[str, ...] = (), **rest: Any) -> dict[str, Any]:
    model, comma, own = qemu.replace("{", "{{").replace("}", "}}").partition(",")
    usual = "".join(text for pattern, text in PROPERTIES.items() if re.fullmatch(pattern, model))
    device = f"{model},id={{id}},{{bus}},romfile={usual}{comma}{own}"
    modules = (*(["virtio_pci"] if model.startswith("virtio") else []), *modules, driver)
    found = {"model": GENERIC, "driver": driver, "interrupts": STOP_POINTS[kind], "can": (kind,)} | rest
    if kind == "network":
        return found | {"qemu": ("-device", f"{device},netdev={{id}},mac={{mac}}"), "modules": modules}
    if kind == "other":
        more, *backend = next((each for pattern, each in BACKENDS.items() if re.fullmatch(pattern, model)), [""])
        return found | {"qemu": ("-device", device + more, *backend), "modules": modules}
    medium = next(each for each in MEDIA if re.fullmatch(each.models, model))
    if "usb-storage" in medium.modules:
        found["append"] = f"usb_storage.delay_use=0 {rest.get('append', '')}".strip()
    return found | {"qemu": _disk(device, medium), "modules": (*modules, *medium.modules), "staged": medium.staged}
