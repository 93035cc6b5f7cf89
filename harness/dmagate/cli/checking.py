"""`check`, and what `shell` shares with it."""

import inspect
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from dmagate.architectures import Architecture
from dmagate.builds import bundle, tools
from dmagate.cell.check import scenario_of
from dmagate.cell.work import Setup
from dmagate.cli import options, running
from dmagate.errors import UsageError
from dmagate.host import cache
from dmagate.results.model import CHECK
from dmagate.scenarios.command import Command
from dmagate.scenarios.definition import Scenario

PROTECTION, DEVICE = "strict", "e1000e"

WithOption = Annotated[
    list[str] | None,
    Option("--with", metavar="PATH", help="A program, script or folder for the guest, with what it needs to start."),
]
FolderOption = Annotated[
    list[Path] | None,
    Option("--cwd", metavar="DIR", help="Where the command starts. Default: here if there is a --with, or else /."),
]


class UsersCommand(running.Suite):
    def __init__(
        self, context: Context, text: str, given: Sequence[str] | None, folders: Sequence[Path] | None, failing: bool
    ) -> None:
        self._failing = failing
        self._context, self._text, self._paths = context, text, [bundle.locate(each) for each in given or ()]
        folder = options.only("--cwd", folders) or (Path() if given else None)
        self._folder = folder.resolve() if folder else Path("/")
        self.words = [CHECK, "-c", text, *(word for path in self._paths for word in ("--with", path))]
        self.words += ["--cwd", self._folder] if folder else []
        self.words += ["--fail-maps"] if failing else []

    def scenarios(self, folders: Sequence[Path], limit: float) -> dict[str, Scenario]:
        return {CHECK: scenario_of(self._text)}

    def files(self, scenarios: Iterable[Scenario], architecture: Architecture) -> Mapping[str, Path]:
        """None, as the cache would keep each version of them. A bad one is refused here, before any build."""
        self._bundle = bundle.Bundle(self._paths, architecture)
        return {}

    def fitted(self, setup: Setup) -> Setup:
        scratch = Path(self._context.with_resource(tempfile.TemporaryDirectory(prefix="dmagate-")))
        self._bundle.pack(scratch / "with")
        # Its folder's name tells the cache of symbols which modules the guest can load.
        (initramfs := scratch / cache.key(setup.initramfs.parent.name, *self._bundle.modules) / "all").parent.mkdir()
        with initramfs.open("wb") as whole:  # the kernel unpacks one after the other
            for part in (setup.initramfs, tools.archive(setup.kernel.architecture), scratch / "with"):
                whole.write(part.read_bytes())
        path, libraries = (tuple(dict.fromkeys(map(str, of))) for of in (self._bundle.path, self._bundle.library_path))
        command = Command(self._text, str(self._folder), path, libraries, self._failing)
        return replace(setup, initramfs=initramfs, command=command)


def check(
    context: Context,
    commands: Annotated[
        list[str], Option("-c", "--command", metavar="COMMAND", help="For bash. It has $DEVICE, $PCI and $PEER.")
    ],
    given: WithOption = None,
    folders: FolderOption = None,
    failing: Annotated[
        bool, Option("--fail-maps", help="Then run it again for each map or allocation, which is made to fail.")
    ] = False,
    protections: Annotated[
        list[str] | None, Option("-p", "--protections", metavar="LIST", help=f"Default: {PROTECTION}.")
    ] = None,
    devices: Annotated[list[str] | None, Option("-d", "--devices", metavar="LIST", help=f"Default: {DEVICE}.")] = None,
    **others: Any,
) -> None:
    """Run your own command in the guest, under the monitor, and judge the result."""
    if not (command := options.only("--command", commands) or "").strip():
        raise UsageError("the command after -c is empty")
    context.obj = UsersCommand(context, command, given, folders, failing)
    running.run(context, protections=protections or [PROTECTION], devices=devices or [DEVICE], **others)


def _with_options_of_run() -> inspect.Signature:
    """Typer reads a command's options from its signature. Only --attacks has no meaning here."""
    own = {name: each for name, each in inspect.signature(check).parameters.items() if name != "others"}
    shared = inspect.signature(running.run).parameters.items()
    return inspect.Signature([*own.values(), *(each for name, each in shared if name not in (*own, "attacks"))])


vars(check)["__signature__"] = _with_options_of_run()
