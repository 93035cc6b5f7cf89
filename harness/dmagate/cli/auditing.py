"""`audit`."""

import json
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
from dmagate.cli.ending import Done, failure_stands
from dmagate.cli.selection import Guests
from dmagate.errors import UsageError
from dmagate.gate import audits
from dmagate.host.files import write_atomically
from dmagate.machine.tables import NO_IOMMU
from dmagate.reports import causes, files, findings
from dmagate.reports.topic import count


def _keep_files(result: watch.Watched, out: Path) -> None:
    pages = [
        {
            "physical": f"{physical:#x}",
            "mappings": [
                {"address": f"{way.address:#x}", "read": way.read, "write": way.write, "live": way.live} for way in ways
            ],
        }
        for physical, ways in groupby(result.ways, lambda way: way.physical)
    ]
    folder = out / "audits" / ".".join(result.audited.where)
    write_atomically(folder / "reach.json", json.dumps(pages, indent=1).encode())
    write_atomically(folder / "console.log", result.console.encode())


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
    tables = defining.load(defines)
    selection, append = Guests(protections, devices, tables), cmdline.joined(appends)
    if unprotected := [name for name in selection.named["protection"] if not tables.protections[name].confines]:
        raise UsageError(f"under {unprotected[0]} a device reaches all of memory, so there is nothing to audit")
    selection.note_unused()
    baseline = options.only("--baseline", baselines)
    earlier = model.load(baseline) if baseline else None
    outputs.AUDIT.check(out, baseline)
    context.with_resource(outputs.AUDIT.taken(out))
    setup = common.prepare(
        kernel,
        devices=selection.devices,
        reference=options.reference(references),
        admit=common.only_with_plugins("audit"),
        tables=tables,
    )
    setup = replace(setup, kernel=replace(setup.kernel, vmlinux=vmlinux or setup.kernel.vmlinux))
    if selection.standalone:
        nic.build()

    before = [each.protection for each in earlier.audited] if earlier else []
    usual = [name for name in plan.protections_of(setup.kernel, before, tables) if tables.protections[name].confines]
    order = list(product(selection.protections(usual), selection.devices))
    iommus = {name: "intel" if each.iommu else NO_IOMMU for name, each in tables.protections.items()}
    specs = [setup.spec(protection, device, iommus[protection], append) for protection, device in order]
    additions.require_loaded(specs, tables)
    found, tasks = model.Audit(format=1, complete=False, kernel=common.identify(setup.kernel), findings=[]), []
    for (protection, device), spec in zip(order, specs, strict=True):
        cmdline.check([spec], cmdline.FOR_WORKLOADS)
        if reason := plan.why_no_guest(spec):
            found.audited.append(model.Audited(protection=protection, device=device, outcome="n/a", reason=reason))
        else:
            tasks.append(partial(watch.audit, spec))

    def deliver(result: watch.Watched) -> None:
        found.audited.append(result.audited)
        found.findings += result.findings
        found.causes = sorted([*found.causes, *result.causes], key=lambda each: order.index(each.where))
        if earlier:
            compare(found, earlier)
        _keep_files(result, out)

    with failure_stands(lambda: audits.judge(found, earlier, selection.named).exit):
        try:
            model.save(found, out)
            files.refresh_page(out)
            dispatch.boots(f"auditing {count(len(tasks), 'guest')}", setup, tasks, jobs, deliver)
            found.complete = True
        finally:
            found.audited.sort(key=lambda each: order.index(each.where))
            found.findings.sort(key=lambda each: order.index(each.where))
            model.save(found, out)
            files.refresh_page(out)
        outputs.AUDIT.drop_outdated(out)
    judgement = audits.judge(found, earlier, selection.named)
    with failure_stands(lambda: judgement.exit):
        files.write(causes.report(judgement), files.AUDIT, out)
    findings.show(judgement)
    raise Done(judgement.exit)
