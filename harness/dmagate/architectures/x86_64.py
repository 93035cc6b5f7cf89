"""x86-64 on QEMU's q35. Its image is described in Documentation/arch/x86/boot.rst."""

import struct
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from dmagate.architectures import packing
from dmagate.architectures.base import Architecture, Image, T, Version, checked_release
from dmagate.errors import UsageError

XLF_KERNEL_64 = 1


class X86(Architecture):
    name = "x86-64"

    native = True
    cpu, debian, kbuild, elf_machine = "x86_64", "amd64", "x86", 62

    option = "X86"
    vital_options = ("SERIAL_8250_CONSOLE",)
    forced_arguments = "CMDLINE_OVERRIDE"
    testable = "testable.config"
    built_images = ("arch/x86/boot/bzImage",)

    plugins = True
    firmware = MappingProxyType(
        {"bios-256k.bin": "seabios", "linuxboot_dma.bin": "qemu-system-data", "kvmvapic.bin": "qemu-system-data"}
    )
    device_tree = False
    machine = (
        *("-machine", "q35,sata=off,smbus=off,i8042=off,smm=off"),
        # x86-64-v2, which the host's programs may need. More features only slow the emulation.
        *("-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand"),
        *("-global", "serial.baudbase=4000000", "-global", "serial.bursts=on"),
    )
    serial = "ttyS"
    # The timer checks fail by chance on a busy host.
    kernel_arguments = "reboot=t no_timer_check tsc=reliable"
    # A CPU that comes online later would spend a second on timing its delay loop, and on patching the kernel's locks.
    late_cpu = "maxcpus=1 lpj=4000000 noreplace-smp"
    iommus = ("intel", "intel-fs", "amd", "viommu")
    no_external_port = ""
    doorbell = range(0)

    argument_registers = (5, 4, 3, 2, 8, 9)  # rdi, rsi, rdx, rcx, r8, r9
    program_counter = 16
    chained_frames = False
    veneers = False
    kernel_bits = 0xFFFF8 << 44
    system_call_prefix = "__x64_sys_"
    # A trap ends in its error code and a count. Older kernels do not put Oops before its name.
    oops = (
        rb"Oops: .{,150}[0-9a-f]{4} \[#\d+\]|(?<![\w -])[\w -]+: [0-9a-f]{4} \[#\d+\]|general protection fault[,:] "
        rb"|PANIC: (?:double fault|early exception)|kernel tried to execute NX-protected|Missing ENDBR: "
        rb"|Corrupted page table at "
    )
    # This function gives the timer's interrupt its new chip before the chip's data, with interrupts on. A tick between
    # the two crashes Linux, before it has looked at any PCI device.
    boot_races = (r"(?s)BUG: kernel NULL pointer.{,4000}RIP: 0010:mp_irqdomain_alloc\+.{,4000} setup_IO_APIC\+",)
    faulting_frame = "RIP:"

    def is_image(self, header: bytes) -> bool:
        return header.startswith(b"HdrS", 0x202) and len(header) >= 0x23C

    def read_image(self, path: Path) -> Image:
        data = path.read_bytes()
        setup_sectors, paragraphs = struct.unpack_from("<B2xI", data, 0x1F1)
        (version_at,) = struct.unpack_from("<H", data, 0x20E)
        (longest_arguments,) = struct.unpack_from("<I", data, 0x238)
        if not data[0x236] & XLF_KERNEL_64:
            raise UsageError(f"{path} is a kernel for 32-bit x86; dmagate boots x86-64 and arm64")
        if len(data) < (setup_sectors + 1) * 512 + (paragraphs - 1) * 16:
            raise UsageError(f"{path} is truncated")
        release, _, rest = data[version_at + 0x200 : 0x10000].split(b"\0")[0].decode(errors="replace").partition(" ")
        version = Version(checked_release(release, path), rest.partition(") ")[2].strip())
        return Image(version, 4096, longest_arguments, data)

    def type_information(self, path: Path) -> bytes:
        data = path.read_bytes()
        offset, length = struct.unpack_from("<2I", data.ljust(0x250), 0x248)
        payload = data[(data[0x1F1] + 1) * 512 + offset :][:length]
        # Kbuild appends the plain size, except to gzip's output, which ends with it.
        return packing.expand(payload if packing.PACKERS.get(payload[:2]) == "gzip" else payload[:-4], path)

    def system_call(self, number: int, arguments: Sequence[T]) -> tuple[int, Sequence[T | int | bytes]]:
        return number, arguments
