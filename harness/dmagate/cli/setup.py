"""`build`, `config` and `shell`."""

from typing import Annotated

from typer import Argument, Option

from dmagate.architectures import ARCHITECTURES, X86_64, Architecture
from dmagate.builds import linux, nic
from dmagate.cell import plan
from dmagate.cell.work import Worker
from dmagate.cli import additions, cmdline, common, defining, options
from dmagate.cli.ending import Done
from dmagate.cli.inspecting import attach_shell
from dmagate.cli.selection import iommus_for
from dmagate.errors import Inconclusive, SetupError, UsageError
from dmagate.host import progress
from dmagate.machine.tables import IOMMUS
from dmagate.reports.wording import plain
from dmagate.sources import origin


def build(
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    devices: options.DevicesOption = None,
    defines: options.DefineOption = None,
    refresh: Annotated[bool, Option("--refresh", help="Fetch the sources again, for their newest versions.")] = False,
) -> None:
    """Build QEMU, the reference kernel, the initramfs and the standalone NIC, and print where they are."""
    tables = defining.load(defines)
    names = options.chosen("device", devices, tables.devices)
    if refresh:
        for project in (options.reference(references).project, "qemu"):
            origin.find(project, refresh=True)
    setup = common.prepare(kernel, devices=names, reference=options.reference(references), tables=tables)
    print(f"qemu: {setup.qemu}\nkernel: {setup.kernel.image}\ninitramfs: {setup.initramfs}", flush=True)
    try:
        print(f"nic: {nic.build()}")
    except SetupError as error:
        progress.console.print(f"The standalone NIC, which only -d vfio-user needs, was not built: {error}")


def config(name: Annotated[str, Argument(metavar=f"[{'|'.join(ARCHITECTURES)}]")] = X86_64.name) -> None:
    """Print the kernel config fragment that makes `tinyconfig` testable."""
    if not (architecture := ARCHITECTURES.get(name.strip().lower())):
        raise UsageError(f"unknown architecture '{name}'. Choose from {', '.join(ARCHITECTURES)}.")
    print((linux.CONFIGS / architecture.testable).read_text(), end="")


def shell(
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    protection: Annotated[list[str] | None, Option("-p", "--protection", help="Default: deferred.")] = None,
    device: Annotated[list[str] | None, Option("-d", "--device", help="Default: e1000e.")] = None,
    iommu: Annotated[list[str] | None, Option(help="Default: intel, or smmuv3 on arm64.")] = None,
    defines: options.DefineOption = None,
    appends: options.AppendOption = None,
    commands: Annotated[list[str] | None, Option("-c", "--command", help="Run this, and exit with its status.")] = None,
) -> None:
    """Boot a guest as a cell would, and open a shell in it."""
    tables = defining.load(defines)
    command, append = options.only("--command", commands), cmdline.joined(appends)
    protections = options.chosen("protection", protection, tables.protections) or ["deferred"]
    devices = options.chosen("device", device, tables.devices) or ["e1000e"]
    iommus = options.chosen("IOMMU", iommu, IOMMUS)

    def the_cell(architecture: Architecture) -> plan.CellKey:
        keys = plan.cells_of(["shell"], protections, devices, iommus_for(architecture, iommus), tables)
        if len(keys) != 1:
            raise UsageError("a shell takes one protection, one device and one IOMMU")
        if tables.protections[keys[0].protection].needs_external_port and architecture.no_external_port:
            raise UsageError(f"{keys[0].protection} does not apply: {architecture.no_external_port}")
        return keys[0]

    ours = options.reference(references)
    setup = common.prepare(kernel, devices=devices[:1], reference=ours, admit=the_cell, tables=tables)
    key = the_cell(setup.kernel.architecture)
    spec, guests = setup.spec_of(key, append), Worker(setup).guests
    cmdline.check([spec])
    additions.require_loaded([spec], tables)
    try:
        guest, readback = guests.guest(spec)
        if readback.problem:
            progress.console.print(f"Note: {plain(readback.problem)}")
        if command is None:
            return attach_shell(guest.machine)
        status, output = guest.agent.try_shell(command, limit=3600)
        print(output, end="")
        raise Done(status >> 8 or (status and 128 + status % 128))
    except Inconclusive as error:
        guests.look()
        raise Inconclusive("\n".join([str(error), *guests.last_words])) from error
    finally:
        guests.discard()
