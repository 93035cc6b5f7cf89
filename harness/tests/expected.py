"""Holds a run against results/verdicts.txt."""

from dataclasses import replace

import verdicts

from dmagate.machine.tables import DEVICES, IOMMUS
from dmagate.results import store
from dmagate.results.model import Verdict

WHOLLY_RECORDED = "6.12-amd64"
LAST_IO_PAGE = ("left-mapped:dma_unmap_sg_attrs", "amd")  # a known bug, which a run meets by chance
WILD_UNMAP = "wrong-address:cp_start_xmit"  # the cause of the known bug `8139cp-failed-map`
AVERTED_CRASH = "reach.idle.untrusted.vmxnet3.intel"  # by `vmxnet3-failed-map`, unless a packet is sent first
WRITE_ONLY, READS_OF_RECEIVE_BUFFERS = ("amd", "viommu"), ("stale.read", "reach.stale", "sweep.stale")


def outcomes(ran):
    """The verdict of each variant, and under "" that of its cell."""
    cells = ran.cells.items()
    return {
        (name, key): each["verdict"] for name, cell in cells for key, each in ({"": cell} | cell["variants"]).items()
    }


def lacking(ran):
    """By scenario and piece, the variants that lack it. All the others have to be judged or n/a."""
    assert ran.results["complete"], ran.stdout[-3000:] + ran.stderr[-3000:]
    found = {}
    for cell in ran.cells.values():
        for name, variant in (cell["variants"] or {"": cell}).items():
            if variant["verdict"] == "inconclusive":
                assert variant.get("lacks") and cell["verdict"] != "blocked", f"{cell['id']}: {variant['reason']}"
                found.setdefault((cell["scenario"], variant["lacks"]), set()).add(name)
    return found


def pieces_lacking(ran):
    return {piece for _, piece in lacking(ran)}


def _expected(table, place):
    """Some kernels are recorded only under `strict`. Where they are like 6.12 there, they have to be so elsewhere."""
    if place in table:
        return table[place]
    strict, usual = place._replace(protection="strict"), place._replace(series=WHOLLY_RECORDED)
    assert strict in table and usual in table, f"{' '.join(place)} is not recorded"
    alike = table[strict].verdict is table[strict._replace(series=WHOLLY_RECORDED)].verdict
    return replace(table[usual], variants=None) if alike else None


def _differences(cell, entry):
    ran = {name: each.verdict for name, each in cell.variants.items() if not each.lacks}
    if (len(ran) == len(cell.variants) or cell.verdict is Verdict.EXPOSED) and cell.verdict is not entry.verdict:
        yield f"{cell.id} is {cell.verdict}, not {entry.verdict}: {cell.reason}"
    if entry.variants is not None:
        yield from (f"{cell.id} has no variant {name}" for name in entry.variants if name not in cell.variants)
        for name, verdict in ran.items():
            if verdict is not (recorded := entry.variants.get(name, entry.verdict)):
                yield f"{cell.id}, {name} is {verdict}, not {recorded}: {cell.variants[name].reason}"


def _guesses(cell):
    """With no IOMMU, a generic NIC's latest frames stand in for its buffers, and their pages may have any new use."""
    generic = cell.device in DEVICES and DEVICES[cell.device].generic
    return generic and (cell.scenario, cell.protection) == ("firewall.neighbour", "off")


def is_unsteady(cell):
    """The wild unmap was seen in it, which may do any harm from then on."""
    return cell.scenario == "reach.idle" and WILD_UNMAP in cell.causes


def differences(found, table, **like):
    """Behind another IOMMU than Intel's, only the cells are compared. A variant that lacks a piece is left out."""
    unlucky = {name for cause in found.causes if (cause.id, cause.iommu) == LAST_IO_PAGE for name in cause.cells}
    for cell in found.cells:
        entry = _expected(table, verdicts.place_of(found.kernel.release, cell)._replace(**like))
        if entry and cell.weakness in IOMMUS[cell.iommu].hides:
            entry = replace(entry, verdict=Verdict.NOT_APPLICABLE)
        if entry and cell.id in unlucky and cell.scenario == "reach.idle":
            entry = replace(entry, verdict=Verdict.EXPOSED)
        if entry and (_guesses(cell) or (cell.stray_report and is_unsteady(cell))):
            entry = replace(entry, variants=None)
        if entry and entry.variants and is_unsteady(cell):
            entry = replace(entry, variants={**entry.variants, "failures": cell.variants["failures"].verdict})
        if entry and cell.id == AVERTED_CRASH and (entry.verdict, cell.verdict) == ("inconclusive", "blocked"):
            continue
        if entry and cell.iommu in WRITE_ONLY and cell.scenario in READS_OF_RECEIVE_BUFFERS:
            entry = replace(entry, verdict=Verdict.BLOCKED)
        if cell.iommu == "intel-fs" and cell.scenario in READS_OF_RECEIVE_BUFFERS:  # no entry is write-only there
            entry = table.get(
                verdicts.place_of(found.kernel.release, cell)._replace(**like | {"series": WHOLLY_RECORDED})
            )
        if entry:
            yield from _differences(cell, entry if cell.iommu in verdicts.IOMMUS else replace(entry, variants=None))


def assert_as_recorded(ran, *, where_recorded=False, **like):
    """`like` names another series or device whose verdicts these have to be."""
    found, table = store.load(ran.out), verdicts.load()
    if where_recorded:
        found.cells = [cell for cell in found.cells if verdicts.place_of(found.kernel.release, cell) in table]
    assert found.complete and found.cells, ran.stdout[-3000:] + ran.stderr[-3000:]
    recordable = not like and all(cell.iommu in verdicts.IOMMUS for cell in found.cells)
    renew = [f"If these are right, run: make results FROM={ran.out}"] if recordable else []
    wrong = list(differences(found, table, **like))
    assert not wrong, "\n".join([*wrong, *renew])
