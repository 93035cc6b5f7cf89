"""`audit`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from dmagate.audit import model, watch
from dmagate.audit.baseline import compare
from dmagate.builds import nic
from dmagate.cell import dispatch, plan
from dmagate.cli import additions, cmdline, common, defining, options, outputs
from dmagate.cli.ending import failure_stands
from dmagate.cli.selection import Guests
from dmagate.errors import UsageError
from dmagate.gate.rules import Exit
from dmagate.gate.scope import Remark
from dmagate.host.files import write_atomically
from dmagate.machine.tables import DEVICES, PROTECTIONS
from dmagate.reports import files, findings
from dmagate.reports.causes import Report
from dmagate.reports.topic import count


def _keep_files(result: watch.Result, out: Path) -> None:
    pages = [
        {
            "physical": f"{physical:#x}",
            "mappings": [
                {"address": f"{way.address:#x}", "read": way.read, "write": way.write, "live": way.live} for way in ways
            ],
        }
        for physical, ways in groupby(result.ways, lambda way: way.physical)
    ]
    folder = out / "audits" / f"{result.audited.protection}.{result.audited.device}"
    write_atomically(folder / "reach.json", json.dumps(pages, indent=1).encode())
    write_atomically(folder / "console.log", result.console.encode())


def _load_baseline(path: Path) -> model.Audit:
    """An audit that failed, for instance as its protection was not in force, excuses nothing."""
    baseline = model.load(path)
    failed = {(each.protection, each.device) for each in baseline.audited if each.outcome != "done"}
    baseline.findings = [each for each in baseline.findings if (each.protection, each.device) not in failed]
    if baseline.causes:
        baseline.causes = [each for each in baseline.causes if each.where not in failed]
    return baseline


def _done(audit: model.Audit) -> set[tuple[str, str]]:
    return {(each.protection, each.device) for each in audit.audited if each.outcome == "done"}


def _remarks(found: model.Audit, baseline: model.Audit | None, named: Mapping[str, Sequence[str]]) -> Iterator[Remark]:
    if not _done(found):
        return
    for kind, names in named.items():
        for name in names:
            if all(each.outcome == "n/a" for each in found.audited if getattr(each, kind) == name):
                yield Remark(f"Cannot judge: every audit of the {kind} {name} is n/a", is_problem=True)
    if baseline:
        before = _done(baseline) | {(each.protection, each.device) for each in baseline.findings}
        compared = len(before & _done(found))
        yield Remark(f"Note: compared {compared} of the baseline's {len(before)} audits")
        if baseline.causes is None:
            yield Remark("Note: the baseline has no causes, so only its functions were compared. Make a new one.")
        if not compared:
            yield Remark("Cannot judge: the baseline shares no audit with this one", is_problem=True)


def _exit_code(found: model.Audit, baseline: model.Audit | None, remarks: Sequence[Remark] = ()) -> Exit:
    if found.having("new"):
        return Exit.FAILED
    if found.unjudged(baseline) or any(each.is_problem for each in remarks):
        return Exit.CANNOT_JUDGE
    return Exit.PASSED if _done(found) else Exit.NOTHING_APPLIES


def audit(
    context: Context,
    kernel: options.KernelOption = None,
    references: options.ReferenceOption = None,
    protections: options.ProtectionsOption = None,
    devices: options.DevicesOption = None,
    defines: options.DefineOption = None,
    out: options.OutOption = Path("dmagate-out"),
    appends: options.AppendOption = None,
    baselines: Annotated[
        list[Path] | None, Option("--baseline", metavar="FILE", help="An earlier audit.json. A new cause fails.")
    ] = None,
    vmlinux: Annotated[
        Path | None, Option(metavar="FILE", exists=True, dir_okay=False, help="Default: the build folder's.")
    ] = None,
    jobs: options.JobsOption = None,
) -> None:
    """Watch a kernel use the memory that its device can reach, and name the code that is exposed."""
    defining.load(defines)
    selection, append = Guests(protections, devices), cmdline.joined(appends)
    if unprotected := [name for name in selection.named["protection"] if not PROTECTIONS[name].iommu]:
        raise UsageError(f"under {unprotected[0]} a device reaches all of memory, so there is nothing to audit")
    options.note_unused(selection.devices)
    baseline = options.only("--baseline", baselines)
    earlier = _load_baseline(baseline) if baseline else None
    outputs.AUDIT.check(out, baseline)
    context.with_resource(outputs.AUDIT.taken(out))
    setup = common.prepare(
        kernel,
        devices=selection.devices,
        reference=options.reference(references),
        admit=common.only_with_plugins("audit"),
    )
    setup = replace(setup, kernel=replace(setup.kernel, vmlinux=vmlinux or setup.kernel.vmlinux))
    if any(DEVICES[name].standalone for name in selection.devices):
        nic.build()

    before = [each.protection for each in earlier.audited] if earlier else []
    usual = [name for name in plan.protections_of(setup.kernel, before) if PROTECTIONS[name].iommu]
    order = list(product(selection.protections(usual), selection.devices))
    additions.require_loaded([setup.spec(protection, device, "intel") for protection, device in order])
    found, tasks = model.Audit(format=1, complete=False, kernel=common.identify(setup.kernel), findings=[]), []
    found.causes = []
    for protection, device in order:
        spec = setup.spec(protection, device, "intel", append)
        cmdline.check([spec], cmdline.FOR_WORKLOADS)
        if reason := plan.why_no_guest(spec):
            found.audited.append(model.Audited(protection=protection, device=device, outcome="n/a", reason=reason))
        else:
            tasks.append(partial(watch.audit, spec))

    def deliver(result: watch.Result) -> None:
        found.audited.append(result.audited)
        found.findings += result.findings
        found.causes = sorted([*(found.causes or ()), *result.causes], key=lambda each: order.index(each.where))
        if earlier:
            compare(found, earlier)
        _keep_files(result, out)

    with failure_stands(lambda: _exit_code(found, earlier)):
        try:
            model.save(found, out)
            files.refresh_page(out)
            dispatch.boots(f"auditing {count(len(tasks), 'guest')}", setup, tasks, jobs, deliver)
            found.complete = True
        finally:
            found.audited.sort(key=lambda each: order.index((each.protection, each.device)))
            found.findings.sort(key=lambda each: order.index((each.protection, each.device)))
            model.save(found, out)
            files.refresh_page(out)
        outputs.AUDIT.drop_outdated(out)
    remarks = list(_remarks(found, earlier, selection.named))
    code = _exit_code(found, earlier, remarks)
    report = Report(found, earlier, code, [each.text for each in remarks])
    with failure_stands(lambda: code):
        files.write_audit(report, out)
    findings.show(report)
    raise common.Done(code)
