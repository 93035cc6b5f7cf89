"""Describes a virtual machine, and turns that into QEMU's command line."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.builds import acpi
from dmagate.kernels import own
from dmagate.kernels.kernel import Kernel
from dmagate.machine import translations
from dmagate.machine.tables import DEVICES, FIREWALL_MODULES, PEERS, Device, Iommu, Protection


@dataclass(frozen=True)
class Slot:
    """A device's place in the machine. `id` is also its name in QEMU and in the guest."""

    id: str
    bus: str
    pci_address: str
    number: int

    @property
    def sysfs(self) -> str:
        return f"/sys/bus/pci/devices/{self.pci_address}"

    @property
    def mac(self) -> str:
        return f"52:54:00:00:00:{self.number:02x}"


DUT = Slot("dut", "bus=rootport", "0000:01:00.0", 1)  # the device under test
PEER = Slot("peer", "addr=3", "0000:00:03.0", 2)  # an honest NIC
SPARE = Slot("spare", "bus=switch-port", "0000:04:00.0", 3)  # behind a switch; only the canary module drives it
SLOTS = {slot.id: slot for slot in (DUT, PEER, SPARE)}
SWITCH = (
    "pcie-root-port,id=switch-root,addr=4,chassis=2,hotplug=off",
    "x3130-upstream,id=switch,bus=switch-root",
    "xio3130-downstream,id=switch-port,bus=switch,chassis=3,hotplug=off",
    f"pci-testdev,id={SPARE.id},{SPARE.bus}",
)

# A panic ends QEMU at once.
KERNEL_ARGUMENTS = "console={serial}0 loglevel=6 panic=-1 {own} cryptomgr.notests"


@dataclass(frozen=True)
class Limits:
    """Seconds until a silent guest counts as hung."""

    boot: float = 60
    step: float = 15


@dataclass(frozen=True)
class Spec:
    qemu: Path
    kernel: Kernel
    initramfs: Path
    protection: Protection
    device: Device
    iommu: Iommu
    append: str = ""
    limits: Limits = field(default_factory=Limits)
    seed: int = 0  # decides every secret and nonce
    spares: bool = False  # a second CPU, which starts offline, and the spare device
    traced: bool = False  # the monitor follows each loan, and checks its rules
    looped: bool = False  # the two NICs are wired to each other, and not to the harness
    bursts: bool = False  # QEMU gets each write to a wire, of at most 68 KiB, in one piece
    qemu_arguments: tuple[str, ...] = ()
    plugin: str = ""  # the name of a TCG plugin; the machine is then given its memory
    nic: Path | None = None  # a standalone NIC, if not the usual build

    @property
    def architecture(self) -> Architecture:
        return self.kernel.architecture

    @property
    def peer(self) -> Device:
        usable = (DEVICES[name] for name in PEERS if not self.kernel.lacks(DEVICES[name].options))
        return next(usable, DEVICES[PEERS[0]])

    @property
    def devices(self) -> list[tuple[Slot, Device]]:
        return [(DUT, self.device), (PEER, self.peer)]

    @property
    def modules(self) -> list[str]:
        """The files, in the order in which they load. A user's own takes the place of the kernel's of that name."""
        names = (*self.iommu.modules, *FIREWALL_MODULES, *self.protection.modules, *self.device.modules)
        files = self.kernel.module_files([*names, *self.peer.modules])
        orders = (self.kernel.load_order.get(name) for name in names if own.is_file(name))
        theirs = {own.name_of(order[-1]): order for order in orders if order}

        def loaded(file: str, waiting: frozenset[str]) -> Iterator[str]:
            """What a user's module needs comes before it, wherever it stands in."""
            *needs, last = theirs.get(name := own.name_of(file), [file])
            if name not in waiting:
                yield from (each for need in needs for each in loaded(need, waiting | {name}))
                yield last

        return list(dict.fromkeys(each for file in files for each in loaded(file, frozenset())))

    @property
    def given_arguments(self) -> list[str]:
        """Those of the kernel's arguments that the user has written."""
        return list(
            filter(None, [*(part.append for part in (self.protection, self.device) if part.defined_at), self.append])
        )

    @property
    def kernel_arguments(self) -> str:
        chosen = [self.iommu.append * (not self.protection.as_found), self.protection.append, self.device.append]
        usual = KERNEL_ARGUMENTS.format(serial=self.architecture.serial, own=self.architecture.kernel_arguments)
        return " ".join(filter(None, [usual, self.architecture.late_cpu * self.spares, *chosen, self.append]))

    @property
    def files(self) -> dict[str, Path]:
        files = {"kernel": self.kernel.image, "initramfs": self.initramfs}
        if self.protection.needs_external_port:
            files["external_port"] = acpi.external_port()
        if self.plugin:
            files["plugin"] = self.qemu.with_name(f"lib{self.plugin}.so")
        return files

    def command(self, fds: Mapping[str, int]) -> list[str]:
        """Every file and socket is passed as a descriptor, so that no path has to suit QEMU's syntax."""
        files = {name: f"/proc/self/fd/{fd}" for name, fd in fds.items()}
        command = [str(self.qemu), "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]
        if any((self.qemu.parent / name).exists() for name in self.architecture.firmware):
            command += ["-L", str(self.qemu.parent)]
        command += [*self.architecture.machine, "-m", "512"]
        # Two CPUs take turns on one thread, so that a guest needs only one of the host's cores.
        accel = ["tcg", *(["thread=single"] if self.spares or self.plugin else [])]
        accel += [translations.option(files["translations"])] if "translations" in files else []
        command += ["-accel", ",".join(accel)]
        command += ["-smp", "2"] if self.spares else []
        command += ["-kernel", files["kernel"], "-initrd", files["initramfs"], "-append", self.kernel_arguments]
        for name in ("console", "agent", "monitor", "debugger"):
            command += ["-chardev", f"socket,id={name},fd={fds[name]}"]
        command += ["-serial", "chardev:console", "-serial", "chardev:agent"]
        command += ["-qmp", "chardev:monitor", "-gdb", "chardev:debugger", "-S"]
        values = files | {"page_kib": str(self.kernel.page_size >> 10)}
        command += [argument.format(**values) for argument in (*self.iommu.qemu, *self.protection.qemu)]
        command += ["-device", "pcie-root-port,id=rootport,addr=2,chassis=1,hotplug=off"]
        for slot, device in self.devices:
            if "network" in device.can and not device.standalone:
                command += ["-netdev", f"stream,id={slot.id},addr.type=fd,addr.str={fds[slot.id]}"]
            command += [text.format(id=slot.id, bus=slot.bus, mac=slot.mac, **files) for text in device.qemu]
        command += [word for device in SWITCH * self.spares for word in ("-device", device)]
        if self.plugin:
            command += ["-plugin", f"{files['plugin']},fd={fds['shared']}"]
        return [*command, *self.qemu_arguments]
