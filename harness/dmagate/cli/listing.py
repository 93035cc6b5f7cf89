"""`list`."""

from typing import Annotated

from rich.table import Table
from typer import Option

from dmagate.architectures import ARCHITECTURES
from dmagate.cli import defining, options
from dmagate.cli.selection import Selection
from dmagate.machine.spec import Limits
from dmagate.machine.tables import IOMMUS
from dmagate.reports import terminal
from dmagate.scenarios import catalogue


def list_(
    cells: Annotated[bool, Option("--cells", help="Print cell ids, one a line.")] = False,
    protections: options.ProtectionsOption = None,
    devices: options.DevicesOption = None,
    iommus: options.IommusOption = None,
    expressions: options.FilterOption = None,
    attacks: options.AttacksOption = None,
    defines: options.DefineOption = None,
) -> None:
    """List the scenarios, protections, devices and IOMMUs, or the cells that options select."""
    tables = defining.load(defines)
    scenarios, console = catalogue.load(attacks or (), Limits().step), terminal.stdout()
    if cells or protections or devices or iommus or any(expressions or ()):
        selection = Selection(list(scenarios), protections, devices, iommus, expressions, tables)
        for key in selection.cells(list(tables.protections)):
            print(key.id)
        return
    usual = {each.iommus[0]: f"on {each.name}" for each in ARCHITECTURES.values()}
    sections: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("scenario", "weakness", "fault"): [(s.name, s.weakness, s.summary) for s in scenarios.values()],
        ("protection", "claims", "meaning"): [
            (p.name, " ".join(p.claims), p.summary) for p in tables.protections.values()
        ],
        ("device", "default", "kind"): [(d.name, "yes" if d.default else "", d.kind) for d in tables.devices.values()],
        ("IOMMU", "default", "meaning"): [(i.name, usual.get(i.name, ""), i.summary) for i in IOMMUS.values()],
    }
    for headings, rows in sections.items():
        table = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        terminal.print_table(console, table)
        console.print()
