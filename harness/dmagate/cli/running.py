"""`run`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from dmagate.architectures import Architecture
from dmagate.builds import nic, prebuilt
from dmagate.cell import guards, plan
from dmagate.cell.dispatch import gateway
from dmagate.cell.guests import GuestCache
from dmagate.cell.patched import Diffed
from dmagate.cell.plan import CellKey
from dmagate.cell.run import Run
from dmagate.cell.work import Setup, Workers
from dmagate.cli import additions, cmdline, common, defining, options, outputs
from dmagate.cli.ending import explain, failure_stands
from dmagate.cli.inspecting import Inspector
from dmagate.cli.repeating import Repeater
from dmagate.cli.selection import Selection
from dmagate.cli.watching import Watcher
from dmagate.errors import UsageError
from dmagate.gate import criteria, waivers
from dmagate.gate.rules import judge
from dmagate.host import cache, commands, progress
from dmagate.machine import code, probe
from dmagate.machine.spec import Limits
from dmagate.machine.tables import Tables
from dmagate.reports import html
from dmagate.results import store
from dmagate.results.model import CHECK, Plan, Results
from dmagate.scenarios import catalogue, programs
from dmagate.scenarios.definition import Scenario
from dmagate.sources import diffs, origin


class Suite:
    """What `run` runs: the scenarios. A command that shares its options and its code gives the context another."""

    words: Sequence[object] = ("run",)  # what a command that repeats a cell starts with

    def scenarios(self, folders: Sequence[Path], limit: float) -> dict[str, Scenario]:
        return catalogue.load(folders, limit)

    def files(self, scenarios: Iterable[Scenario], architecture: Architecture) -> Mapping[str, Path]:
        """What the guest needs for them, by its paths there."""
        return programs.files_of(scenarios, architecture)

    def fitted(self, setup: Setup) -> Setup:
        """With whatever else the workers need."""
        return setup


def _shard(text: str | None) -> tuple[int | None, int]:
    if text is None:
        return None, 1
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard takes I/N, where I counts from 1 to N, and not '{text}'")
    return int(match[1]), int(match[2])


def _concerned(
    keys: Sequence[CellKey], scenarios: Mapping[str, Scenario], changed: Sequence[str], tables: Tables
) -> list[CellKey]:
    names = {name for name, scenario in scenarios.items() if guards.touched(scenario.guards, changed)}
    devices = {name for name, device in tables.devices.items() if guards.touched(device.sources, changed)}
    tested = {path for key in keys for path in guards.driver_of(key.device, tables)}
    for name in tables.devices:
        if guards.touched([path for path in guards.driver_of(name, tables) if path not in tested], changed):
            progress.console.print(f"Note: the driver of {name} has changed, and only -d {name} would test it")
    # Nothing tells which files hold a user's protection, or a driver that names none, so any change may concern them.
    devices |= {each.name for each in tables.defined_devices if not guards.driver_of(each.name, tables)}
    theirs = {each.name for each in tables.defined_protections}
    return [key for key in keys if key.scenario in names or key.device in devices or key.protection in theirs]


def _plan(keys: Sequence[CellKey], scenarios: Mapping[str, Scenario], setup: Setup) -> Plan:
    kernel = setup.kernel
    ruled_out = {key.id: why for key in keys if (why := plan.why_not(scenarios[key.scenario], setup.spec_of(key)))}
    return Plan(
        cells=[key.id for key in keys],
        applicable=len(keys) - len(ruled_out),
        ruled_out=ruled_out,
        scenarios=cache.key(*sorted({scenarios[key.scenario].source_key for key in keys})),
        modules=cache.key(*kernel.guest_files.values()),
    )


def run(
    context: Context,
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    protections: options.ProtectionsOption = None,
    devices: options.DevicesOption = None,
    iommus: options.IommusOption = None,
    expressions: options.FilterOption = None,
    changed: Annotated[
        list[str] | None, Option(metavar="FILE...", help="Only the cells that these kernel files concern.")
    ] = None,
    patches: Annotated[
        list[Path] | None,
        Option("--diff", metavar="FILE", help="A patch. Exit 3 if a function that it changes never ran."),
    ] = None,
    attacks: options.AttacksOption = None,
    defines: options.DefineOption = None,
    out: options.OutOption = Path("dmagate-out"),
    appends: options.AppendOption = None,
    baselines: options.BaselineOption = None,
    waiver_files: options.WaiversOption = None,
    jobs: Annotated[int | None, Option("-j", "--jobs", min=0, help="Guests at a time. Default: one a core.")] = None,
    hosts: Annotated[
        list[str] | None, Option("--host", metavar="[N*]HOST[//python=PATH]", help="More workers, through ssh.")
    ] = None,
    shard: Annotated[list[str] | None, Option(metavar="I/N", help="Run the Ith of N parts.")] = None,
    repeat: Annotated[
        int | None, Option(metavar="TRIALS", min=1, max=100_000, help="For each variant. Default: the scenario's.")
    ] = None,
    seed: Annotated[int, Option(help="Decides every secret and nonce.")] = 0,
    bisect: Annotated[bool, Option("--bisect", help="Exit as `git bisect run` expects.")] = False,
    fail_fast: Annotated[bool, Option("--fail-fast", help="End the run at the first failure of the gate.")] = False,
    own_qemu: options.QemuOption = None,
    timeout: Annotated[
        float,
        Option(metavar="SECONDS", min=1, max=86400, help="For one step in the guest. A boot gets four times that."),
    ] = Limits().step,
    keep: Annotated[bool, Option("--keep", help="Open a shell in the guest of a cell that does not pass.")] = False,
    gdb: Annotated[bool, Option("--gdb", help="Hold such a guest for gdb.")] = False,
) -> None:
    """Run scenarios against a kernel, and judge the result."""
    if context.args and not changed:
        raise UsageError(f"unexpected argument '{context.args[0]}'; a kernel goes after --kernel")
    if jobs == 0 and not hosts:
        raise UsageError("--jobs 0 leaves no worker; add --host")
    tables, diff = defining.load(defines), diffs.read(patches) if patches else None
    folders = tuple(folder.absolute() for folder in attacks or ())
    suite = context.ensure_object(Suite)
    scenarios = suite.scenarios(folders, timeout)
    brought = partial(suite.files, scenarios.values())
    selection = Selection(list(scenarios), protections, devices, iommus, expressions, tables)
    append = cmdline.joined(appends)
    selection.require_an_iommu()
    selection.note_unused()
    number, shards = _shard(options.only("--shard", shard))
    baseline = options.only("--baseline", baselines)
    gate, shipped = common.Gate(baseline, waiver_files), waivers.shipped(defining.twins(tables), defining.bases(tables))
    outputs.RUN.check(out, baseline)

    def admit(architecture: Architecture) -> None:
        if gate.baseline:
            criteria.require_comparable(gate.baseline, architecture.name)
        parts = selection.parts(architecture)
        if own_qemu:
            probe.require_qemu(own_qemu, parts)

    context.with_resource(outputs.RUN.taken(out))
    ours = options.reference(references)
    setup = common.prepare(kernel, own_qemu, selection.devices, brought, ours, admit, tables)
    if selection.standalone:
        nic.build()
    setup = suite.fitted(replace(setup, limits=Limits(4 * timeout, timeout), seed=seed, attacks=folders))
    earlier = {cell.protection for cell in gate.baseline.cells} if gate.baseline else ()
    keys = selection.cells(plan.protections_of(setup.kernel, earlier, tables), setup.kernel.architecture)
    additions.require_loaded([setup.spec_of(key) for key in keys], tables)
    diffed = Diffed(diff, code.tested_by(*map(setup.spec_of, keys))) if diff else None
    if changed or (diff and CHECK not in scenarios):
        keys = _concerned(keys, scenarios, [*(changed or ()), *context.args, *(diffed.paths if diffed else ())], tables)
    cmdline.check({key.boot: setup.spec_of(key, append) for key in keys}.values())

    asked = {"shards": shards, "repeat": repeat, "append": append, "named": selection.named}
    asked["diff"] = cache.key(repr(diff)) if diff else ""
    found = Results(
        format=1,
        complete=False,
        seed=seed,
        accel="tcg",
        qemu=probe.qemu_version(setup.qemu),
        sources={
            name: prebuilt.source_of(file) or str(origin.find(name))
            for name, own, file in (("qemu", own_qemu, setup.qemu), (ours.project, kernel, setup.kernel.image))
            if not own
        },
        kernel=common.identify(setup.kernel),
        plan=_plan(keys, scenarios, setup).model_copy(update=asked),
        shard=number,
        claims=common.claims(tables),
        cells=[],
    )
    holding = [waiver.recorded(shipped=True) for waiver in shipped if waiver.holds_for(found.kernel.release)]
    found.terms = criteria.of(found, waivers=holding)
    gate.bind(found, list(scenarios), tables)

    paths = {"--attacks": attacks, "--define": defines, "--waivers": waiver_files}
    paths["--qemu"] = [own_qemu] if own_qemu else None
    values = {"--append": append, "--repeat": repeat, "--seed": seed, "--reference": references and ours}
    longer = {"--timeout": timeout} if timeout != Limits().step else {}
    repeater = Repeater(setup, kernel or (), paths, {**values, **longer}, out, baseline, found, suite.words)
    inspect = Inspector(found, gdb=gdb, patience=timeout) if keep or gdb else None
    watch = Watcher(found, fail_fast=fail_fast)
    gateways = [gateway(each) for each in hosts or ()]
    workers = Workers(commands.cores() if jobs is None else jobs, gateways, GuestCache(html.load_templates))
    by_id = {key.id: key for key in keys}
    with failure_stands(lambda: judge(found).exit):
        try:
            ways = {"hasty": fail_fast, "sharing": not (kernel or append) and origin.is_usual(ours.project)}
            run = Run(setup, scenarios, found, workers, out, repeater.command, inspect, watch, **ways)
            run.run([by_id[name] for name in found.planned], diffed)
        except BaseException as error:  # the cells that have ended are still judged
            explain(error)
            found.complete = False
            store.save(found, out)
        else:
            outputs.RUN.drop_outdated(out)
    common.finish(judge(found), out)
