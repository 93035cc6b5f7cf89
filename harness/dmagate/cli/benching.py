"""`bench` and `figures`."""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from dmagate.bench import experiments, growth, hardware, paper, rows
from dmagate.bench.boot import Measured, confirmed
from dmagate.bench.plan import NEWER, WORKLOADS, tasks, workload_of
from dmagate.cell import dispatch, plan
from dmagate.cli import additions, cmdline, common, defining, options, outputs
from dmagate.cli.ending import Done, failure_stands
from dmagate.cli.selection import Guests
from dmagate.errors import UsageError
from dmagate.gate import benches
from dmagate.gate.cases import Exit
from dmagate.host import progress
from dmagate.host.files import write_atomically
from dmagate.reports import agreement, costs, files
from dmagate.reports.topic import count

MachineOption = Annotated[
    list[Path] | None,
    Option("--machine", metavar="FILE", help="A TOML file of your machine's constants, for the modelled figures."),
]


def _write_profile(path: Path, counts: Counter[str]) -> None:
    lines = (f"{100 * count / counts.total():6.2f}% {count:11} {name}\n" for name, count in counts.most_common())
    write_atomically(path, "".join(lines).encode())


def _load_baseline(path: Path) -> rows.Bench:
    baseline = rows.load(path)
    if not baseline.complete:
        raise UsageError(f"the baseline {path} is of a bench that did not finish")
    if twice := [key for key, count in Counter(row.key for row in baseline.rows).items() if count > 1]:
        raise UsageError(f"the baseline {path} has the figure {', '.join(twice[0])} twice")
    return baseline


def _modelled(bench: rows.Bench, machine: hardware.Hardware) -> list[rows.Row]:
    """Put the machine's figures in place of any others. Returns them all, with those that are not to be shown."""
    measured = [row for row in bench.rows if row.kind != "modelled"]
    modelled = experiments.modelled(measured, bench.curves, machine)
    shown = paper.published(modelled, beside=machine == hardware.of_the_paper())
    bench.rows, bench.machine = costs.in_order([*measured, *shown], bench), machine.model_dump()
    return modelled


def bench(
    context: Context,
    workloads: Annotated[
        list[str] | None, Argument(metavar="[WORKLOAD]...", help=f"Default: all of {', '.join(WORKLOADS)}.")
    ] = None,
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    protections: options.ProtectionsOption = None,
    devices: options.DevicesOption = None,
    defines: options.DefineOption = None,
    out: options.OutOption = Path("dmagate-out"),
    appends: options.AppendOption = None,
    baselines: Annotated[
        list[Path] | None, Option("--baseline", metavar="FILE", help="An earlier bench.json to judge against.")
    ] = None,
    margin: Annotated[float, Option(metavar="PERCENT", min=0, help="By how much a counted cost may grow.")] = 5,
    runs: Annotated[int, Option(min=1, max=100, help="Boot each guest this often, and report the spread.")] = 1,
    profile: Annotated[bool, Option("--profile", help="Also write each workload's instructions by function.")] = False,
    machines: MachineOption = None,
    jobs: options.JobsOption = None,
) -> None:
    """Count what each protection costs, and write bench.json, tables and figures."""
    tables = defining.load(defines)
    names = [name.strip().lower() for word in workloads or WORKLOADS for name in word.split(",") if name.strip()]
    if unknown := [name for name in names or [""] if name not in WORKLOADS]:
        raise UsageError(f"unknown workload '{unknown[0]}'. Choose from {', '.join(WORKLOADS)}.")
    selection, append = Guests(protections, devices, tables), cmdline.joined(appends)
    named, used = {"workload": names if workloads else [], **selection.named}, selection.devices
    if standalone := selection.standalone:
        raise UsageError(f"{standalone[0]} works in its own time, so its counts would not repeat; measure virtio-net")
    selection.note_unused()
    baseline = options.only("--baseline", baselines)
    earlier = _load_baseline(baseline) if baseline else None
    if earlier and not earlier.machine and not workloads:
        names = [name for name in names if name not in NEWER]
        progress.console.print(f"Note: the baseline is older than {' and '.join(NEWER)}, which are left out")
    machine = hardware.load(options.only("--machine", machines))
    if not math.isfinite(margin):
        raise UsageError("--margin has to be a number")
    outputs.BENCH.check(out, baseline)
    context.with_resource(outputs.BENCH.taken(out))
    ours, admit = options.reference(references), common.only_with_plugins("bench")
    setup = common.prepare(kernel, devices=used, reference=ours, admit=admit, tables=tables)
    before = {row.protection for row in earlier.rows} if earlier else set()
    usual = plan.protections_of(setup.kernel, before, tables)
    chosen = selection.protections([name for name in usual if name in before or not tables.protections[name].as_found])
    cmdline.check((setup.spec(name, used[0], "intel", append) for name in chosen), cmdline.FOR_WORKLOADS)
    additions.require_loaded([setup.spec(name, device, "intel") for name in chosen for device in used], tables)
    work = list(tasks(setup, names, chosen, used, append, profile)) * runs
    left_out = len(earlier.rows) if earlier else 0
    if earlier:
        asked = (row for row in earlier.rows if workload_of(row) in names and row.protection in chosen)
        earlier.rows = [row for row in asked if row.device in (*used, "none")]
        left_out -= len(earlier.rows)
        work = [partial(confirmed, boot, earlier.rows, margin / 100) for boot in work]

    tested, samples, curves = common.identify(setup.kernel), list[rows.Row](), list[rows.Curve]()
    found = rows.Bench(format=1, complete=False, kernel=tested, claims=common.claims(tables), rows=[])
    judge = partial(benches.judge, found, earlier, margin, named, left_out)

    def deliver(outcome: Measured) -> None:
        samples.extend(outcome.rows)
        curves.extend(outcome.curves)
        found.problems += filter(None, [outcome.problem])
        found.skipped = sorted({*found.skipped, *outcome.skipped})
        for name, counts in outcome.profiles.items():
            _write_profile(out / "profiles" / f"{name}.txt", counts)

    with failure_stands(lambda: judge().exit):
        try:
            rows.save(found, out)
            dispatch.boots(f"measuring in {count(len(work), 'boot')}", setup, work, jobs, deliver)
            found.complete = not found.problems
        finally:
            found.curves = list(rows.averaged_curves(curves))
            found.rows = list(growth.labelled(samples, runs))
            _modelled(found, machine)
            files.write_costs(found, out)
        outputs.BENCH.drop_outdated(out)
    judgement = judge()
    with failure_stands(lambda: judgement.exit):
        files.write(costs.report(judgement), files.BENCH, out)
    costs.show(judgement, files.results_in(out))
    raise Done(judgement.exit)


def figures(
    source: Annotated[Path, Argument(metavar="[BENCH]", help="A bench.json, or its folder.")] = Path("dmagate-out"),
    machines: MachineOption = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where the folder paper/ goes.")] = Path("dmagate-out"),
) -> None:
    """Draw the papers' figures from a bench's counts, with their points beside ours. It boots nothing."""
    machine, found = hardware.load(options.only("--machine", machines)), rows.load(source)
    outputs.BENCH.check(out, None)
    modelled = _modelled(found, machine)
    from dmagate.reports import plates  # matplotlib takes a second to load

    drawn = plates.write(found, out / "paper")
    is_the_papers = machine == hardware.of_the_paper()
    agreement.show(found, modelled if is_the_papers else [], drawn, plates.NEEDS, out / "paper")
    raise Done(Exit.PASSED if drawn else Exit.NOTHING_APPLIES)
