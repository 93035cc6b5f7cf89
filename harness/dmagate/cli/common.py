"""What several commands share."""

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
from dmagate.kernels import kernel, own
from dmagate.kernels.kernel import Admit, Kernel
from dmagate.machine import models, probe
from dmagate.machine.tables import ALL_MODULES, BUILT_IN, Tables
from dmagate.reports import files, terminal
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


def finish(judgement: RunJudgement, out: Path) -> NoReturn:
    with failure_stands(lambda: judgement.exit):
        files.write_all(judgement, out)
    terminal.show(judgement, files.bench_in(out))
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
        check(X86_64)
    if not parts and not own_qemu:
        # Each build has stretches that use one core. This one's errors come up again below.
        threading.Thread(target=_try_to_build_qemu, daemon=True).start()
    opened = open_kernel(parts, devices, reference, check, tables)
    root = initramfs.build({**opened.guest_files, **brought}, architecture=opened.architecture)
    return Setup(own_qemu.absolute() if own_qemu else qemu.build(opened.architecture), opened, root, tables=tables)
