"""The options that several commands take, and what it means to give one twice."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option
from typer.core import TyperCommand, TyperOption

from dmagate.builds.linux import Reference
from dmagate.cell.plan import hint
from dmagate.errors import SetupError, UsageError
from dmagate.host import progress
from dmagate.machine.tables import Part

T = TypeVar("T")

KernelOption = Annotated[
    list[Path] | None,
    Option(
        "--kernel",
        metavar="PATH",
        help="A part of the kernel: build folder, bzImage, Image, UKI, modules folder, config, tarball, package or "
        "folder of packages. Repeat it for more parts. Default: the reference kernel.",
    ),
]
ReferenceOption = Annotated[
    list[Reference] | None, Option("--reference", help="The kernel to build when there is no --kernel. Default: lts.")
]
ProtectionsOption = Annotated[
    list[str] | None, Option("-p", "--protections", metavar="LIST", help="Default: all that the kernel has.")
]
DevicesOption = Annotated[
    list[str] | None, Option("-d", "--devices", metavar="LIST", help="Default: e1000e,virtio-net,nvme.")
]
IommusOption = Annotated[
    list[str] | None, Option("--iommu", metavar="LIST", help="Default: intel, or smmuv3 on arm64.")
]
FilterOption = Annotated[
    list[str] | None, Option("-k", metavar="EXPR", help="Only cells whose id matches one of these, as in pytest.")
]
JobsOption = Annotated[int | None, Option("-j", "--jobs", min=1, help="Guests at a time. Default: one a core.")]
QemuOption = Annotated[Path | None, Option("--qemu", metavar="PATH", help="A QEMU of your own, with the adversary.")]
AppendOption = Annotated[list[str] | None, Option("--append", metavar="ARGS", help="More kernel arguments.")]
AttacksOption = Annotated[list[Path] | None, Option(metavar="DIR", help="A folder of your own scenarios.")]
DefineOption = Annotated[
    list[Path] | None, Option("--define", metavar="FILE", help="A TOML file of your own devices and protections.")
]
OutOption = Annotated[Path, Option(metavar="DIR", help="Where results and reports go.")]
BaselineOption = Annotated[
    list[Path] | None, Option("--baseline", metavar="FILE", help="An earlier results.json to judge against.")
]
WaiversOption = Annotated[list[Path] | None, Option("--waivers", metavar="FILE", help="A TOML file of waivers.")]


def chosen(what: str, lists: Sequence[str] | None, table: Mapping[str, Part]) -> list[str]:
    """All that the lists name, in the table's order. Each is separated by commas."""
    names: list[str] = []
    for text in lists or ():
        names += [name.strip().lower() for name in text.split(",") if name.strip()] or [""]
    for name in names:
        if name not in table:
            raise UsageError(f"unknown {what} '{name}'.{hint(name, list(table))} Choose from {', '.join(table)}.")
    return [name for name in table if name in names]


def only(option: str, values: Sequence[T] | None) -> T | None:
    """For an option whose values cannot add up, and where dropping one would test less than was asked."""
    if len(set(values or ())) > 1:
        raise UsageError(f"{option} takes one value, and was given {' and '.join(map(str, values or ()))}")
    return values[0] if values else None


def reference(given: Sequence[Reference] | None) -> Reference:
    return only("--reference", given) or Reference.LTS


class Subcommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                progress.console.print(f"Note: {option.opts[-1]} was given {count} times, and the last one counts")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        if ctx.params.get("references") and ctx.params.get("kernel"):
            raise UsageError("--reference chooses the kernel to test when there is no --kernel. Give only one of them.")
        try:
            return super().invoke(ctx)
        except SystemExit as error:  # no command ends this way, so the code is not the gate's
            raise SetupError(f"something called sys.exit({error.code!r})") from error
