"""arm64 on QEMU's virt, which describes itself by a device tree and needs no firmware."""

from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from dmagate.architectures import arm64_calls, arm64_image
from dmagate.architectures.base import Architecture, Image, T


class Arm64(Architecture):
    name = "arm64"

    native = False
    cpu, debian, kbuild, elf_machine = "aarch64", "arm64", "arm64", 183

    option = "ARM64"
    vital_options = ("SERIAL_AMBA_PL011_CONSOLE", "PCI_HOST_GENERIC")
    forced_arguments = "CMDLINE_FORCE"
    testable = "testable-arm64.config"
    built_images = ("arch/arm64/boot/Image", "arch/arm64/boot/Image.gz", "arch/arm64/boot/vmlinuz.efi")

    plugins = False
    firmware = MappingProxyType({})
    device_tree = True
    # This CPU has 16 KiB pages, and no pointer authentication or SVE, which are slow to emulate.
    machine = ("-machine", "virt,gic-version=3,msi=its,acpi=off", "-cpu", "neoverse-n1")
    serial = "ttyAMA"
    # KASLR would unmap the kernel at each return to the agent, which empties QEMU's TLB.
    kernel_arguments = "kpti=0"
    late_cpu = "maxcpus=1"
    iommus = ("smmuv3", "viommu")
    no_external_port = (
        "no port can be marked as external on arm64: QEMU's virt has none, and Linux heeds one only on x86"
    )
    doorbell = range(0x809_0000, 0x80A_0000)  # the ITS's translation frame

    argument_registers = (0, 1, 2, 3, 4, 5)
    program_counter = 32
    chained_frames = True
    veneers = True
    kernel_bits = 0xFF << 48  # the top byte may be KASAN's tag
    system_call_prefix = "__arm64_sys_"
    oops = (
        rb"Unable to handle kernel |Internal error: .{1,150} \[#\d+\]|SError Interrupt on CPU"
        rb"|Insufficient stack space to handle|Unhandled .{1,30} exception on CPU"
    )
    boot_races = ()
    faulting_frame = "pc : "

    def is_image(self, header: bytes) -> bool:
        return arm64_image.is_image(header)

    def read_image(self, path: Path) -> Image:
        return arm64_image.read(path)

    def type_information(self, path: Path) -> bytes:
        return arm64_image.btf_in(path)

    def system_call(self, number: int, arguments: Sequence[T]) -> tuple[int, Sequence[T | int | bytes]]:
        return arm64_calls.translate(number, arguments)
