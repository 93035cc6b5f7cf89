"""What several commands share."""

import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import initramfs, linux, qemu
from dmagate.builds.linux import Reference
from dmagate.cell import plan
from dmagate.cell.work import Setup
from dmagate.cli import additions
from dmagate.cli.ending import Done, failure_stands
from dmagate.errors import UsageError
from dmagate.gate import criteria, waivers
from dmagate.gate.rules import RunJudgement
from dmagate.host import cache, progress
from dmagate.kernels import kernel, own
from dmagate.kernels.kernel import Admit, Kernel
from dmagate.kernels.parts import is_source_or_build
from dmagate.machine import models, probe
from dmagate.machine.tables import ALL_MODULES, BUILT_IN, FIREWALL_MODULES, IOMMUS, Tables
from dmagate.reports import files, kcidb, terminal
from dmagate.results import store
from dmagate.results.model import CHECK, Claims, KernelId, Results
from dmagate.scenarios import catalogue


def identify(tested: Kernel) -> KernelId:
    return KernelId(release=tested.release, sha256=tested.sha256, architecture=tested.architecture.name)


def claims(tables: Tables = BUILT_IN) -> dict[str, Claims]:
    return {
        name: Claims(
            weaknesses=list(each.claims),
            changes_machine=bool(each.qemu),
            **each.model_dump(include={"as_found", "extends", "summary", "append", "options"}),
        )
        for name, each in tables.protections.items()
    }


class Gate:
    """Reads the gate's inputs at once, so that a bad one is refused before any work."""

    def __init__(self, baseline: Path | None, waiver_files: Sequence[Path] | None, *, afresh: bool = False) -> None:
        self.baseline, self._afresh = store.load(baseline) if baseline else None, afresh
        self._waivers = [waiver for file in waiver_files or () for waiver in waivers.load(file)]
        kcidb.given_build()
        self.replaces = [name for name, given in (("baseline", baseline), ("waivers", waiver_files)) if given or afresh]

    def bind(self, found: Results, scenarios: Sequence[str] = (), tables: Tables = BUILT_IN) -> Results:
        """Put what was given into the results' criteria. The rest of those stays."""
        known = found.whole_plan
        if self._waivers:
            names = {CHECK, *scenarios, *catalogue.load(), *(cell.scenario for cell in found.cells)}
            known += plan.every_id(list(names), tables)
        if self._afresh and found.terms:
            found.terms.baseline = None
        given = [waiver.recorded(known) for waiver in self._waivers]
        found.terms = criteria.of(found, self.baseline, given if "waivers" in self.replaces else None)
        return found


def report_command(
    results: Path, baseline: Path | None = None, waiver_files: Sequence[Path] | None = None, *, afresh: bool = False
) -> str:
    words: list[object] = ["dmagate", "report", results, *(["--baseline", baseline] if baseline else [])]
    words += [word for file in waiver_files or () for word in ("--waivers", file)]
    return shlex.join(map(str, [*words, *(["--afresh"] if afresh else [])]))


def finish(judgement: RunJudgement, out: Path) -> NoReturn:
    with failure_stands(lambda: judgement.exit):
        files.write_all(judgement, out)
    terminal.show(judgement, files.bench_in(out), report_command(out))
    raise Done(judgement.exit)


def only_with_plugins(command: str) -> Admit:
    def admit(architecture: Architecture) -> None:
        if not architecture.plugins:
            raise UsageError(
                f"`dmagate {command}` works only on x86-64 kernels, and this one is for {architecture.name}"
            )

    return admit


def open_kernel(
    parts: Sequence[Path] | None,
    devices: Sequence[str] = (),
    reference: Reference = Reference.LTS,
    admit: Admit = lambda _: None,
    tables: Tables = BUILT_IN,
) -> Kernel:
    """With the modules of these devices, and of the user's protections."""
    used = [*(tables.devices[name] for name in devices), *tables.protections.values()]
    theirs = {name: own.read(name, part.defined_at) for part in used for name in part.modules if own.is_file(name)}
    wanted = {name for part in used for name in part.modules if name not in theirs}
    wanted |= {name for module in theirs.values() for name in module.depends}
    if parts:
        opened = kernel.from_parts(parts, sorted({*ALL_MODULES, *wanted}), admit)
    else:
        more = {name for device in devices for name in tables.devices[device].modules} - {*ALL_MODULES, *theirs}
        flavour = ("drivers+vmxnet3" if "vmxnet3" in more else "drivers") if more else None
        opened = kernel.from_build(linux.build(flavour=flavour, reference=reference))
    opened = own.added(opened, theirs)
    additions.require_possible(opened, devices, tables)
    return opened


def without_modules(opened: Kernel, devices: Sequence[str], tables: Tables) -> list[str]:
    """What a run on these devices, or on the default ones, needs modules for that were built and not given."""
    used = [each for name, each in tables.devices.items() if (name in devices if devices else each.default)]
    needs = {part.name: (part.options, part.modules) for part in (*used, IOMMUS[opened.architecture.iommus[0]])}
    needs["the firewall"] = ("NF_TABLES", "IPV6", "TEXTSEARCH_KMP", *plan.STRING_MATCH_OPTIONS), FIREWALL_MODULES
    return [what for what, need in needs.items() if opened.lacks_modules(*need)]


def _note_kernel_here() -> None:
    if is_source_or_build(Path()):
        folder = "." if Path(".config").is_file() else "BUILD_FOLDER"
        note = "Note: this uses dmagate's reference kernel, and not the one in this folder."
        progress.console.print(f"{note} For that, add --kernel {folder}")


def _try_to_build_qemu() -> None:
    with suppress(Exception):
        qemu.build()


def prepare(
    parts: Sequence[Path] | None,
    own_qemu: Path | None = None,
    devices: Sequence[str] = (),
    programs: Callable[[Architecture], Mapping[str, Path]] = lambda _: {},
    reference: Reference = Reference.LTS,
    admit: Admit = lambda _: None,
    tables: Tables = BUILT_IN,
) -> Setup:
    """Build or open all that a guest needs. `programs` gives more files for it, by their paths there.

    `admit` may refuse the kernel's architecture, before anything is built.
    """
    brought: dict[str, Path] = {}

    def check(architecture: Architecture) -> None:
        admit(architecture)
        if own_qemu:
            probe.require_target(own_qemu, architecture)
        brought.update(programs(architecture))
        for device in (each for each in tables.defined_devices if each.name in devices):
            models.require_defined(own_qemu or qemu.build(architecture), device, architecture)

    if not parts:
        _note_kernel_here()
        check(X86_64)
    if not parts and not own_qemu and cache.may_build("qemu"):
        # Each build has stretches that use one core. This one's errors come up again below.
        threading.Thread(target=_try_to_build_qemu, daemon=True).start()
    opened = open_kernel(parts, devices, reference, check, tables)
    if lacking := without_modules(opened, devices, tables):
        progress.console.print(f"Note: modules for {', '.join(lacking)} were built and not given; {opened.modules_fix}")
    root = initramfs.build({**opened.guest_files, **brought}, architecture=opened.architecture)
    return Setup(own_qemu.absolute() if own_qemu else qemu.build(opened.architecture), opened, root, tables=tables)
