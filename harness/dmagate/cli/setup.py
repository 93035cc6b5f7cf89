"""`build`, `config` and `shell`."""

import codecs
from contextlib import suppress
from functools import partial
from typing import Annotated

from typer import Argument, Context, Option

from dmagate.architectures import ARCHITECTURES, X86_64, Architecture
from dmagate.builds import linux, nic
from dmagate.cell import plan
from dmagate.cell.work import Worker
from dmagate.cli import additions, checking, cmdline, common, defining, options
from dmagate.cli.ending import Done
from dmagate.cli.inspecting import attach_shell
from dmagate.cli.selection import iommus_for
from dmagate.errors import Inconclusive, SetupError, UsageError
from dmagate.guest.causes import Explainer
from dmagate.host import progress
from dmagate.machine.tables import IOMMUS
from dmagate.reports.wording import plain
from dmagate.results.causes import joined
from dmagate.scenarios.command import CommandRunner, machine_for
from dmagate.scenarios.guest import Guest
from dmagate.sources import origin

LONGEST_COMMAND = 3600  # seconds, for `shell -c`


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


def _tell_causes(guest: Guest, runner: CommandRunner) -> None:
    """On standard error, which leaves standard output to the command."""
    spec, say = guest.machine.spec, progress.console.print
    if not guest.dma_monitor:
        return say("The monitor did not run, as the kernel lacks CONFIG_KALLSYMS.")
    try:
        runner.unbind()
        _ = guest.stops.symbols
    except Inconclusive as error:
        say(f"The driver was not unbound, so a leak would not show: {plain(error)}")
    with suppress(Inconclusive):  # QEMU has ended with its guest
        assert guest.stops.known
        causes = joined(Explainer(spec, guest.stops.known).causes(guest.dma_monitor.take().breaches))
        for cause in causes:
            say(f"The monitor found {plain(cause.id)}: {plain(cause.title)}")
            for title, lines in cause.traces.items():
                say("\n    | ".join(map(plain, [f"    {title}:", *lines])))
        if not causes:
            say("The monitor found no cause.")


def shell(
    context: Context,
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    protection: Annotated[list[str] | None, Option("-p", "--protection", help="Default: deferred.")] = None,
    device: Annotated[list[str] | None, Option("-d", "--device", help="Default: e1000e.")] = None,
    iommu: Annotated[list[str] | None, Option(help="Default: intel, or smmuv3 on arm64.")] = None,
    defines: options.DefineOption = None,
    appends: options.AppendOption = None,
    commands: Annotated[list[str] | None, Option("-c", "--command", help="Run this, and exit with its status.")] = None,
    given: checking.WithOption = None,
    folders: checking.FolderOption = None,
) -> None:
    """Boot a guest as `check` would, and open a shell in it."""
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

    users = checking.UsersCommand(context, command or "", given, folders, failing=False)
    ours = options.reference(references)
    setup = users.fitted(common.prepare(kernel, None, devices[:1], partial(users.files, ()), ours, the_cell, tables))
    assert setup.command
    key = the_cell(setup.kernel.architecture)
    spec, guests = machine_for(setup.spec_of(key, append)), Worker(setup).guests
    cmdline.check([spec])
    additions.require_loaded([spec], tables)
    try:
        guest, readback = guests.guest(spec, driven=False)
        if readback.problem:
            progress.console.print(f"Note: {plain(readback.problem)}")
        (runner := CommandRunner(guest, setup.command)).set_up()
        if command is None:
            attach_shell(guest.machine)
            return _tell_causes(guest, runner)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            status = runner.run(LONGEST_COMMAND, lambda data: print(decoder.decode(data), end="", flush=True))
        finally:
            print(decoder.decode(b"", final=True), end="")
        _tell_causes(guest, runner)
        if status is None:
            raise Inconclusive(f"the command did not end within {LONGEST_COMMAND} s")
        raise Done(status)
    except Inconclusive as error:
        guests.look()
        raise Inconclusive("\n".join([str(error), *guests.last_words])) from error
    finally:
        guests.discard()
