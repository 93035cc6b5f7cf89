"""`doctor`: checks the host and a kernel, and names the fix for each thing that is missing."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import cross, linux, prebuilt, programs, qemu, tools
from dmagate.builds.linux import Reference
from dmagate.cell.plan import STRING_MATCH_OPTIONS
from dmagate.cell.work import Setup, Worker
from dmagate.cli import cmdline, common, defining, options
from dmagate.cli.ending import Done
from dmagate.errors import Inconclusive, Missing, NotApplicable, SetupError
from dmagate.gate.cases import Exit
from dmagate.host import cache, commands
from dmagate.kernels.kernel import Kernel
from dmagate.machine import probe
from dmagate.machine.spec import Spec
from dmagate.machine.tables import DEVICES, IOMMUS, NO_IOMMU, Part, Tables
from dmagate.reports.wording import plain
from dmagate.rules.cases import Cases
from dmagate.rules.module_lender import ModuleLender
from dmagate.scenarios.guest import Guest
from dmagate.scenarios.sweeps import NO_RESOURCE
from dmagate.traffic.inspections import ban_the_word
from dmagate.traffic.link import Link

HEADERS = {"glib-2.0": "libglib2.0-dev", "zlib": "zlib1g-dev", "libelf": "libelf-dev"}
NIC_HEADERS = {"json-c": "libjson-c-dev", "cmocka": "libcmocka-dev"}
NEEDED_OPTIONS = ("KALLSYMS", "BUG", "INET", "NF_TABLES", *STRING_MATCH_OPTIONS)


@dataclass(frozen=True)
class Check:
    what: str
    fix: str = ""  # empty if all is well
    vital: bool = True


def _failed(what: str, why: object) -> Check:
    """`why` has the fix after a semicolon, if one is known."""
    cause, _, fix = str(why).rpartition("; ")
    return Check(f"{what}: {cause or fix}", fix if cause else "mend that, as a run would stop there too")


def _host() -> Iterator[Check]:
    missing = {name: package for name, package in commands.PACKAGES.items() if not commands.find(name)}
    if "pkg-config" not in missing:
        for name, package in (HEADERS | NIC_HEADERS).items():
            if not subprocess.run([commands.tool("pkg-config"), "--exists", name]).returncode:
                continue
            if name in HEADERS:
                missing[name] = package
            else:
                yield Check(name, f"apt install {package}, if you use -d vfio-user", False)
    for name, package in qemu.FIRMWARE.items():
        if not any((folder / name).is_file() for folder in qemu.FIRMWARE_FOLDERS):
            yield Check(f"the firmware {name}", f"apt install {package}, unless QEMU's source is upstream's", False)
    if not commands.find("pahole"):
        yield Check("pahole", "apt install pahole, to have struct layouts read from a kernel's BTF or DWARF", False)
    if not prebuilt.part("tools") and not commands.find("apt-get"):  # which would fetch them
        for name in (name for name in tools.NAMES if not commands.find(name)):
            yield Check(name, f"install {programs.package_of(name)}, if you use `check` or `shell`", False)
    if missing and prebuilt.part("qemu", "qemu") and prebuilt.part("linux", "linux"):
        packages = " ".join(sorted(set(missing.values())))
        yield Check("the tools for building", f"apt install {packages}, to build what the wheel does not hold", False)
    else:
        yield from (Check(name, f"apt install {package}") for name, package in missing.items())
    if not missing:
        yield Check("the host's programs and libraries")
    if shortage := commands.memory_shortage():  # a guest shows whether it is too low
        yield replace(_failed("memory", shortage), vital=False)
    try:
        cache.root().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.root()).close()
        yield Check(f"the cache, {cache.root()}")
    except SetupError as error:
        yield _failed("the cache", error)
    except OSError as error:
        yield Check(f"the cache, {cache.root()}: {error.strerror}", "set DMAGATE_CACHE to a writable folder")


def _parts(devices: list[str], architecture: Architecture, tables: Tables) -> list[Part]:
    """A generic device is checked only if it is asked for."""
    iommus = (IOMMUS[name] for name in architecture.iommus)
    return [*(each for each in tables.devices.values() if not each.generic or each.name in devices), *iommus]


def _options(kernel: Kernel, devices: list[str], tables: Tables) -> Iterator[Check]:
    if kernel.options is None:
        yield Check("the kernel's config", "add it with --kernel to have each option checked", False)
        return
    for name in linux.options_in(linux.CONFIGS / kernel.architecture.testable):
        if kernel.lacks([name]):
            # Without a driver, IPv6 or SMP, there is only less to test.
            yield Check(f"CONFIG_{name}", f"scripts/config --enable {name}", name in NEEDED_OPTIONS)
    if "DMA_API_DEBUG" in kernel.options:
        yield _failed("the sweeps' variant `resource`", NO_RESOURCE)
    needed = common.without_modules(kernel, [*devices, *(name for name in DEVICES if DEVICES[name].default)], tables)
    yield from (Check(f"the modules for {what}", kernel.modules_fix) for what in needed)
    for part in _parts(devices, kernel.architecture, tables):
        if part.name not in needed and kernel.lacks_modules(part.options, part.modules):
            yield Check(f"the modules for {part.name}", f"{kernel.modules_fix}, if you use it", False)


def _lend(lender: ModuleLender) -> None:
    with lender.lending([Cases().control()]) as lent:
        found = lent.data()
        lent.end()
    if not found:
        raise Inconclusive("the device does not reach what the canary module lends it")


def _pieces(guest: Guest) -> Iterator[Check]:
    """Tries each thing that a variant may lack, as the variant would."""

    def second_cpu() -> None:
        guest.cpus.use_both()
        if guest.cpus.count == 1:
            raise guest.cpus.why_one()

    tries: dict[str, Callable[[], object]] = {
        "the canary module": lambda: _lend(guest.module_lender),
        "the spare device": lambda: _lend(guest.spare_lender),
        "a second CPU": second_cpu,
    }
    if isinstance(link := guest.driver, Link):
        tries |= {
            "IPv6": lambda: link.path(6),
            "the firewall": guest.net.firewall,
            "the string match": lambda: ban_the_word(link),
        }
    for what, attempt in tries.items():
        try:
            attempt()
            yield Check(what)
        except Missing as error:
            yield _failed(what, error)
        except NotApplicable as error:
            yield Check(f"{what}: {error}", "add that, to have more tested", False)


def _guest(setup: Setup, spec: Spec, more: Callable[[Guest], Iterator[Check]] = lambda _: iter(())) -> list[Check]:
    """The first is of the guest itself."""
    cmdline.check([spec])
    what, guests = f"a guest with {spec.device.name} under {spec.protection.name}", Worker(setup).guests
    try:
        (guest := guests.protected_guest(spec)).check()
        others = list(more(guest))
        if reports := guest.machine.console.reports:
            return [Check(f"{what}: the kernel reported a bug: {reports[0]}", "mend that first, as it may hide others")]
        return [Check(what), *others]
    except (Inconclusive, NotApplicable) as error:
        guests.look()
        table = spec.device.defined_at or spec.protection.defined_at
        fix = f"see {table}" if table else f"build with what `{spec.architecture.config_command}` prints"
        if spec.device.generic and spec.device.options:
            fix += f", and {', '.join(f'CONFIG_{name}' for name in spec.device.options)}"
        if guests.machine and guests.machine.process.failure() and commands.memory_shortage():
            fix = "raise the memory cap"
        return [Check("\n  | ".join([f"{what}: {error}", *guests.last_words]), fix)]
    finally:
        guests.discard()


def _guests(
    parts: list[Path] | None, own_qemu: Path | None, devices: list[str], ours: Reference, tables: Tables, append: str
) -> Iterator[Check]:
    setup = common.prepare(parts, own_qemu, devices, reference=ours, tables=tables)
    iommu = setup.kernel.architecture.iommus[0]
    usual = setup.spec("strict", "virtio-net", iommu).peer.name
    spec = replace(setup.spec("strict", usual, iommu, append), spares=True)
    yield from (checks := _guest(setup, spec, _pieces))
    if checks[0].fix:
        return
    for name in (name for name in devices if name != usual):
        yield from _guest(setup, setup.spec("strict", name, iommu, append))
    for each in tables.defined_protections:
        if each.needs_external_port and (reason := spec.architecture.no_external_port):
            yield Check(f"{each.name}: {reason}", "extend another protection", False)
            continue
        yield from _guest(setup, setup.spec(each.name, usual, iommu if each.iommu else NO_IOMMU, append))


def _checks(
    parts: list[Path] | None, own_qemu: Path | None, devices: list[str], ours: Reference, tables: Tables, append: str
) -> Iterator[Check]:
    yield from (checks := list(_host()))
    kernel = None
    if parts and not any(check.fix and check.vital for check in checks):
        kernel = common.open_kernel(parts, devices, tables=tables)
    if own_qemu:
        needed = _parts(devices, kernel.architecture if kernel else X86_64, tables)
        fix = "build it with qemu-patches/ and malicious-nic/qemu/"
        lacks = [Check(f"{own_qemu} lacks {what}", fix) for what in probe.qemu_lacks(own_qemu, needed)]
        yield from lacks or [Check(str(own_qemu))]
        checks += lacks
    if any(check.fix and check.vital for check in checks):
        return
    if kernel:
        yield Check(f"Linux {kernel.release} for {kernel.architecture.name}")
        yield from _options(kernel, devices, tables)
        try:
            if kernel.vmlinux:  # in which a run looks up functions and lines
                cross.tool(kernel.architecture, "nm")
        except SetupError as error:
            yield _failed("the build folder", error)
    try:
        with cache.building_nothing("qemu", "linux", "sources"):
            yield from _guests(parts, own_qemu, devices, ours, tables, append)
    except cache.NotBuilt as error:
        yield Check(f"a guest: {error}", "run `dmagate build`", False)
    except SetupError as error:
        yield _failed("a guest", error)


def doctor(
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    own_qemu: options.QemuOption = None,
    devices: Annotated[
        list[str] | None, Option("-d", "--devices", metavar="LIST", help="Also boot these. Default: those of --define.")
    ] = None,
    defines: options.DefineOption = None,
    appends: options.AppendOption = None,
) -> None:
    """Check the host and a kernel. Exits 3 if a run could not judge all that applies."""
    tables = defining.load(defines)
    named = options.chosen("device", devices, tables.devices) or [each.name for each in tables.defined_devices]
    healthy = True
    for check in _checks(kernel, own_qemu, named, options.reference(references), tables, cmdline.joined(appends)):
        state = "ok" if not check.fix else "MISSING" if check.vital else "note"
        print(f"{state:8}{plain(check.what, keep=chr(10))}" + (f"\n        fix: {check.fix}" if check.fix else ""))
        healthy &= state != "MISSING"
    raise Done(Exit.PASSED if healthy else Exit.CANNOT_JUDGE)
