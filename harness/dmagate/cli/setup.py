"""`build`, `config` and `shell`."""

from typing import Annotated

from typer import Option

from dmagate import progress
from dmagate.builds import linux, nic
from dmagate.cell import plan
from dmagate.cell.guests import GuestCache
from dmagate.cli import cmdline, common, defining, options
from dmagate.cli.inspecting import attach_shell
from dmagate.errors import Inconclusive, SetupError, UsageError
from dmagate.machine.tables import DEVICES, IOMMUS, PROTECTIONS
from dmagate.reports.wording import plain
from dmagate.sources import origin


def build(
    kernel: common.KernelOption = None,
    references: options.ReferenceOption = None,
    devices: options.DevicesOption = None,
    defines: options.DefineOption = None,
    refresh: Annotated[bool, Option("--refresh", help="Fetch the sources again, for their newest versions.")] = False,
) -> None:
    """Build QEMU, the reference kernel, the initramfs and the standalone NIC, and print where they are."""
    defining.load(defines)
    names = options.chosen("device", devices, DEVICES)
    if refresh:
        for project in (options.reference(references).project, "qemu"):
            origin.find(project, refresh=True)
    setup = common.prepare(kernel, devices=names, reference=options.reference(references))
    print(f"qemu: {setup.qemu}\nkernel: {setup.kernel.image}\ninitramfs: {setup.initramfs}", flush=True)
    try:
        print(f"nic: {nic.build()}")
    except SetupError as error:
        progress.console.print(f"The standalone NIC, which only -d vfio-user needs, was not built: {error}")


def config() -> None:
    """Print the kernel config fragment that makes `tinyconfig` testable."""
    print(linux.TESTABLE.read_text(), end="")


def shell(
    kernel: common.KernelOption = None,
    references: options.ReferenceOption = None,
    protection: Annotated[list[str] | None, Option("-p", "--protection", help="Default: deferred.")] = None,
    device: Annotated[list[str] | None, Option("-d", "--device", help="Default: e1000e.")] = None,
    iommu: Annotated[list[str] | None, Option(help="Default: intel.")] = None,
    defines: options.DefineOption = None,
    appends: options.AppendOption = None,
    commands: Annotated[list[str] | None, Option("-c", "--command", help="Run this, and exit with its status.")] = None,
) -> None:
    """Boot a guest as a cell would, and open a shell in it."""
    defining.load(defines)
    command, append = options.only("--command", commands), cmdline.joined(appends)
    keys = plan.cells_of(
        ["shell"],
        options.chosen("protection", protection, PROTECTIONS) or ["deferred"],
        options.chosen("device", device, DEVICES) or ["e1000e"],
        options.chosen("IOMMU", iommu, IOMMUS) or ["intel"],
    )
    if len(keys) != 1:
        raise UsageError("a shell takes one protection, one device and one IOMMU")
    setup = common.prepare(kernel, devices=[keys[0].device], reference=options.reference(references))
    spec, guests = setup.spec(keys[0].protection, keys[0].device, keys[0].iommu, append), GuestCache()
    cmdline.check([spec])
    try:
        guest, readback = guests.guest(spec)
        if readback.problem:
            progress.console.print(f"Note: {plain(readback.problem)}")
        if command is None:
            return attach_shell(guest.machine)
        status, output = guest.agent.try_shell(command, limit=3600)
        print(output, end="")
        raise common.Done(status >> 8 or (status and 128 + status % 128))
    except Inconclusive as error:
        guests.look()
        raise Inconclusive("\n".join([str(error), *guests.last_words])) from error
    finally:
        guests.discard()
