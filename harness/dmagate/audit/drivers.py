"""Tells a driver's code from the rest of the kernel, without debug information."""

from dmagate.guest.symbols import Symbols
from dmagate.kernels import own
from dmagate.machine.spec import Spec

# The linker lays drivers/ out in one piece. PCI comes before every driver of a PCI device, and net/ after them all.
FIRST = "pci_bus_read_config_byte"
AFTER_LAST = "sock_alloc_file"


def functions(symbols: Symbols, modules: set[str]) -> set[str]:
    """Those of the modules, and of all built-in drivers. If these cannot be found, all built-in code counts."""
    first, end = (next(iter(symbols.entries(name)), 0) for name in (FIRST, AFTER_LAST))
    built_in = range(first, end) if 0 < first < end else range(1 << 64)
    return {s.function for s in symbols.all if (s.module in modules if s.module else s.start in built_in)}


def modules_of(spec: Spec) -> set[str]:
    """The device's modules, with those that they depend on."""
    return set(map(own.name_of, spec.kernel.module_files(spec.device.modules)))
