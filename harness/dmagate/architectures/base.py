"""What an architecture has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

from dmagate.errors import UsageError

T = TypeVar("T")


class Version(NamedTuple):
    """What a kernel calls itself."""

    release: str
    build: str  # as `uname -v` prints it

    def __str__(self) -> str:
        return f"{self.release} ({self.build})" if self.build else self.release


@dataclass(frozen=True)
class Image:
    """A kernel image that has been read."""

    version: Version
    page_size: int
    longest_arguments: int  # in bytes
    bootable: bytes  # what QEMU is given


def checked_release(release: str, path: Path) -> str:
    if not release.isprintable() or "/" in release or not release[:1].isdigit():
        raise UsageError(f"{path} has a damaged header: its release reads {release[:64]!r}")
    return release


@dataclass(frozen=True)
class Architecture(ABC):
    """All in which the kernels and machines of one architecture differ from those of another."""

    name: ClassVar[str]  # as results give it

    # Building for it
    native: ClassVar[bool]  # the host's own programs and compiler serve
    cpu: ClassVar[str]  # as GNU's tools and QEMU name it
    debian: ClassVar[str]
    kbuild: ClassVar[str]  # the value of ARCH
    elf_machine: ClassVar[int]

    # Its kernels
    option: ClassVar[str]  # that only their configs have, less CONFIG_
    vital_options: ClassVar[tuple[str, ...]]  # without these the machine is mute; the first is the console's
    forced_arguments: ClassVar[str]  # the option with which a kernel ignores its command line
    testable: ClassVar[str]  # the config fragment that makes tinyconfig testable
    built_images: ClassVar[tuple[str, ...]]  # where a build folder has its image, the best first

    # Its machine
    plugins: ClassVar[bool]  # whether it can be measured and audited
    firmware: ClassVar[Mapping[str, str]]  # each file, with its Debian package
    device_tree: ClassVar[bool]
    machine: ClassVar[tuple[str, ...]]  # QEMU's arguments
    serial: ClassVar[str]  # the name of its serial ports, less their numbers
    kernel_arguments: ClassVar[str]
    late_cpu: ClassVar[str]  # the kernel's arguments for a second CPU that starts offline
    iommus: ClassVar[tuple[str, ...]]  # the first is the default
    no_external_port: ClassVar[str]  # why no device can be made untrusted, or nothing
    doorbell: ClassVar[range]  # physical addresses that take interrupts, if the IOMMU has to map them

    # Its running kernel
    argument_registers: ClassVar[tuple[int, ...]]  # as gdb numbers them
    program_counter: ClassVar[int]
    chained_frames: ClassVar[bool]  # a saved stack holds only live frames
    veneers: ClassVar[bool]  # a module may reach the kernel's functions by stubs, so that its calls do not name them
    kernel_bits: ClassVar[int]  # that are set in every address of the kernel's
    system_call_prefix: ClassVar[str]  # of the functions that serve them
    oops: ClassVar[bytes]  # a pattern for the first line of the bug reports that are its own
    boot_races: ClassVar[tuple[str, ...]]  # a pattern for the report of each crash that a boot can meet by chance
    faulting_frame: ClassVar[str]  # marks the line of a report that is no return address

    @abstractmethod
    def is_image(self, header: bytes) -> bool:
        """Whether a file that starts like this is one of its kernels."""

    @abstractmethod
    def read_image(self, path: Path) -> Image:
        """Raises UsageError if it is damaged, or of a kind that cannot be tested."""

    @abstractmethod
    def type_information(self, path: Path) -> bytes:
        """The part of a bootable image in which pahole finds BTF."""

    @abstractmethod
    def system_call(self, number: int, arguments: Sequence[T]) -> tuple[int, Sequence[T | int | bytes]]:
        """What to send for a call that is given as x86-64 would take it."""

    @property
    def config_command(self) -> str:
        """The one that prints `testable`."""
        return "dmagate config" + (f" {self.name}" if not self.native else "")

    def is_kernel_address(self, word: int) -> bool:
        return word & self.kernel_bits == self.kernel_bits
