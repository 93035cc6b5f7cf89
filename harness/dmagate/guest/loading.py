"""Loads the guest's modules, and makes sure that the driver that was asked for has the device."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from dmagate.errors import Inconclusive, Missing, NotApplicable, Piece
from dmagate.guest.session import Session
from dmagate.kernels import own
from dmagate.kernels.kernel import Kernel
from dmagate.machine.agent import Call, Sys
from dmagate.machine.spec import PEER, Slot
from dmagate.machine.tables import Device


def parameters_of(module: str, arguments: str) -> str:
    """The kernel leaves `module.name=value` of a loadable module to modprobe, which the guest does not use."""
    words = (word.partition(".") for word in re.findall(r'(?:"[^"]*"|\S)+', arguments))
    return " ".join(rest for name, _, rest in words if name.replace("-", "_") == own.name_of(module) and rest)


def load_modules(session: Session, modules: Iterable[str]) -> None:
    agent, spec = session.agent, session.machine.spec
    for module in modules:
        session.stops.forget()
        fd = agent.call(Sys.OPEN, f"/modules/{module}", os.O_RDONLY)
        load = Call(Sys.FINIT_MODULE, fd, parameters_of(module, spec.kernel_arguments), 0, may_fail=True)
        error = -agent.run(load, Call(Sys.CLOSE, fd), limit=spec.limits.boot)[0].value
        if error and module in spec.kernel.users_modules:
            raise Inconclusive(f"your module {own.name_of(module)} did not load: {os.strerror(error)}")
        if error == errno.ENOENT and spec.kernel.withheld:  # an unknown symbol
            raise Inconclusive(f"the module {module} needs one that was not given; {spec.kernel.modules_fix}")
        # A module for a CPU feature that is absent, such as a faster CRC, says that there is no device.
        if error not in (0, errno.ENODEV, errno.EEXIST):
            raise Inconclusive(f"the module {module} did not load: {os.strerror(error)}. Is it of another build?")


def _absent(kernel: Kernel, slot: Slot, table: Device) -> NotApplicable | Missing:
    """Only a driver that the kernel is known not to have makes a cell n/a."""
    needed = ", ".join(f"CONFIG_{option}" for option in table.options) or own.name_of(table.driver)
    lacked = ", ".join(kernel.lacks(table.options))
    all_given = kernel.options is not None and kernel.whole and own.name_of(table.driver) not in kernel.withheld
    not_built = lacked or (needed if not table.options and all_given else "")
    cause = f"the kernel has no {table.name} driver ({not_built or needed}), built in or as a given module"
    if not_built:
        fix = f"build the kernel with {not_built}"
    elif kernel.options is None:
        fix = "add the kernel's modules with --kernel, or its config if it has no such driver"
    else:
        fix = kernel.modules_fix
    if slot == PEER:
        return Missing(Piece.PEER, f"the second, honest NIC cannot be used, as {cause}; {fix}")
    return NotApplicable(cause) if not_built else Missing(Piece.DRIVER, f"{cause}; {fix}")


def _require_module(session: Session, slot: Slot, table: Device) -> None:
    """A generic device names a module, whose driver may have another name, and may sit on virtio's bus."""
    script = "for link in driver driver/module virtio*/driver virtio*/driver/module; do readlink $link; done"
    links = session.agent.try_shell(f"cd {slot.sysfs} && {script}")[1].split()
    kernel, bound = session.machine.spec.kernel, dict.fromkeys(PurePosixPath(link).name for link in links)
    wanted = own.name_of(kernel.load_order[table.driver][-1] if own.is_file(table.driver) else table.driver)
    if wanted in map(own.name_of, bound):
        return
    others = [name for name in bound if own.name_of(name) != "virtio_pci"]
    if others:
        raise Inconclusive(f"{' or '.join(others)} has taken {table.name}, and not {wanted}")
    present = f"ls -d /sys/module/{wanted} /sys/bus/*/drivers/{wanted.replace('_', '[_-]')} 2>/dev/null"
    if not session.agent.try_shell(present)[1]:
        raise _absent(kernel, slot, table)
    raise Inconclusive(f"the driver {wanted} did not take {table.name}")


def bound_driver(session: Session, slot: Slot, table: Device) -> str:
    """The folder in sysfs of the PCI driver that has the device."""
    link = f"readlink {slot.sysfs}/driver || echo"
    if by_module := table.generic or table.defined_at:
        _require_module(session, slot, table)
    listed = session.agent.shell(link if by_module else f"[ -d /sys/bus/{table.driver} ] || exit 0; {link}")
    if not listed:
        raise _absent(session.machine.spec.kernel, slot, table)
    if not listed.strip():
        raise Inconclusive(f"the {table.name} driver did not take the device")
    return f"/sys/bus/pci/drivers/{PurePosixPath(listed.strip()).name}"
