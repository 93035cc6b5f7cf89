"""`bench`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from dmagate.bench import growth, model, rows
from dmagate.bench.boot import Outcome, confirmed
from dmagate.bench.plan import WORKLOADS, tasks, workload_of
from dmagate.cell import dispatch, plan
from dmagate.cli import additions, cmdline, common, defining, options, outputs
from dmagate.cli.ending import failure_stands
from dmagate.cli.selection import Guests
from dmagate.errors import UsageError
from dmagate.gate.rules import Exit
from dmagate.host.files import write_atomically
from dmagate.machine.tables import DEVICES, PROTECTIONS
from dmagate.reports import costs, files
from dmagate.reports.topic import count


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


def _unmeasured(found: rows.Bench, named: Mapping[str, Sequence[str]]) -> list[str]:
    measured = {
        "workload": {workload_of(row) for row in found.rows},
        "protection": {row.protection for row in found.rows},
        "device": {row.device for row in found.rows},
    }
    return [
        f"the {kind} {name} was asked for, and has no figure"
        for kind, names in named.items()
        for name in names
        if measured[kind] - {"none"} and name not in measured[kind]  # dmapool's test takes no device
    ]


def _judge(
    found: rows.Bench, baseline: rows.Bench | None, margin: float, named: Mapping[str, Sequence[str]]
) -> tuple[Exit, list[str]]:
    pairs = rows.counted_pairs(baseline, found) if baseline else []
    grown = [costs.growth(old, new) for old, new in pairs if growth.has_grown(old, new, margin / 100)]
    problems = [f"not measured: {problem}" for problem in found.problems] + _unmeasured(found, named)
    measured = {row.key for row in found.rows}
    expected = [row.key for row in baseline.rows if row.kind == "counted"] if baseline else []
    if lost := [key for key in expected if key not in measured]:
        problems.append(f"{len(lost)} of the baseline's figures were not measured, such as {', '.join(lost[0])}")
    compared = {new.key for _, new in pairs}
    if baseline and found.rows and not pairs:
        problems.append("the baseline has none of these counted figures")
    elif baseline and (new := [row.key for row in found.rows if row.kind == "counted" and row.key not in compared]):
        problems.append(f"the baseline lacks {len(new)} of the counted figures, such as {', '.join(new[0])}")
    if grown or problems:
        return Exit.FAILED if grown else Exit.CANNOT_JUDGE, grown + problems
    if not found.rows:
        return Exit.NOTHING_APPLIES, ["none of these workloads applies to this kernel, protection and device"]
    passed = f"None of {len(pairs)} counted figures has grown by more than {margin:g}%."
    if noisy := sum(bool(growth.noise_of(old)) for old, _ in pairs):
        passed += f" For the {noisy} that do not repeat, that is on top of their noise."
    return Exit.PASSED, [passed] * bool(baseline)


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
    jobs: options.JobsOption = None,
) -> None:
    """Count what each protection costs, and write bench.json, tables and figures."""
    defining.load(defines)
    names = [name.strip().lower() for word in workloads or WORKLOADS for name in word.split(",") if name.strip()]
    if unknown := [name for name in names or [""] if name not in WORKLOADS]:
        raise UsageError(f"unknown workload '{unknown[0]}'. Choose from {', '.join(WORKLOADS)}.")
    selection, append = Guests(protections, devices), cmdline.joined(appends)
    named, used = {"workload": names * bool(workloads), **selection.named}, selection.devices
    if standalone := [name for name in used if DEVICES[name].standalone]:
        raise UsageError(f"{standalone[0]} works in its own time, so its counts would not repeat; measure virtio-net")
    options.note_unused(used)
    baseline = options.only("--baseline", baselines)
    earlier = _load_baseline(baseline) if baseline else None
    if not math.isfinite(margin):
        raise UsageError("--margin has to be a number")
    outputs.BENCH.check(out, baseline)
    context.with_resource(outputs.BENCH.taken(out))
    setup = common.prepare(
        kernel, devices=used, reference=options.reference(references), admit=common.only_with_plugins("bench")
    )
    before = {row.protection for row in earlier.rows} if earlier else set()
    usual = plan.protections_of(setup.kernel, before)
    chosen = selection.protections([name for name in usual if name in before or not PROTECTIONS[name].as_found])
    cmdline.check((setup.spec(name, used[0], "intel", append) for name in chosen), cmdline.FOR_WORKLOADS)
    additions.require_loaded([setup.spec(name, device, "intel") for name in chosen for device in used])
    work = list(tasks(setup, names, chosen, used, append, profile)) * runs
    notes = []
    if earlier:
        size = len(earlier.rows)
        asked = (row for row in earlier.rows if workload_of(row) in names and row.protection in chosen)
        earlier.rows = [row for row in asked if row.device in (*used, "none")]
        if left_out := size - len(earlier.rows):
            notes.append(f"Note: the bench left out {left_out} of the baseline's {size} figures")
        work = [partial(confirmed, boot, earlier.rows, margin / 100) for boot in work]

    tested, samples = common.identify(setup.kernel), list[rows.Row]()
    found = rows.Bench(format=1, complete=False, kernel=tested, claims=common.claims(), rows=[])

    def deliver(outcome: Outcome) -> None:
        samples.extend(outcome.rows)
        found.problems += filter(None, [outcome.problem])
        found.skipped = sorted({*found.skipped, *outcome.skipped})
        for name, counts in outcome.profiles.items():
            _write_profile(out / "profiles" / f"{name}.txt", counts)

    with failure_stands(lambda: _judge(found, earlier, margin, named)[0]):
        try:
            rows.save(found, out)
            dispatch.boots(f"measuring in {count(len(work), 'boot')}", setup, work, jobs, deliver)
            found.complete = not found.problems
        finally:
            measured = list(growth.labelled(samples, runs))
            found.rows = costs.in_order([*measured, *model.modelled(measured)], found)
            files.write_costs(found, out)
        outputs.BENCH.drop_outdated(out)
    code, messages = _judge(found, earlier, margin, named)
    costs.show(found, [*(f"n/a: {reason}" for reason in found.skipped), *notes, *messages], files.results_in(out))
    raise common.Done(code)
