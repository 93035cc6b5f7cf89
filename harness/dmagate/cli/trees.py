"""`tree`: for people who change the project's QEMU or kernel code."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dmagate.host import progress
from dmagate.sources import origin, saving, series, worktree
from dmagate.sources.changes import CHANGES

app = typer.Typer(help="Work on the changes to Linux or QEMU in git.", no_args_is_help=True, rich_markup_mode=None)


class Project(StrEnum):
    LINUX = "linux"
    MAINLINE = "mainline"
    QEMU = "qemu"


@app.command()
def checkout(project: Project, folder: Path) -> None:
    """Make a git work tree of the upstream source, with the project's changes as commits."""
    with progress.step(f"making a work tree of {project}"):
        worktree.check_out(origin.find(project), CHANGES[project], folder.absolute())


@app.command()
def save(project: Project, folder: Path) -> None:
    """Write back what has changed in a work tree's commits, unless it has changed in this checkout too."""
    saving.save(project, folder.absolute())


@app.command()
def export(
    project: Project,
    folder: Path,
    name: Annotated[
        str | None,
        typer.Option("--series", metavar="NAME", help="With a cover letter: dmapool, damn, or mainline's fixes."),
    ] = None,
) -> None:
    """Write the changes, new files included, as a series for `git am`."""
    chosen = None if name is None else series.named(CHANGES[project], name)
    with progress.step(f"exporting the changes to {project}"):
        worktree.export(origin.find(project), CHANGES[project], folder, chosen)
