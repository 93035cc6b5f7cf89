"""Turns the project's changes into a git work tree, and into a series for upstream."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.sources import saving, together
from dmagate.sources.changes import Changes, misfit, version_of
from dmagate.sources.commits import BASE, FORMAT, Patch, git, scratch, text_of
from dmagate.sources.origin import Source
from dmagate.sources.series import Series


def _read(changes: Changes, patches: Sequence[Path]) -> dict[Path, Patch]:
    read = {file: Patch.read(file) for file in patches}
    for name, count in Counter(name for patch in read.values() for name in patch.new_files).items():
        if count > 1:
            raise UsageError(f"more than one New-file: line in {changes.patch_folder} names {name}")
        if not changes.place_of(name).is_file():
            raise UsageError(f"a New-file: line in {changes.patch_folder} names {name}, which does not exist")
    return read


def _fill(source: Source, changes: Changes, patches: dict[Path, Patch], tree: Path, *, whole: bool) -> None:
    """Commit the upstream files, all or only those that are patched, and then each patch with its new files."""
    source.unpack(tree)
    touched = sorted({name for patch in patches.values() for name in patch.files if (tree / name).exists()})
    git(tree, "init", "--quiet")
    git(tree, "config", "gc.auto", "0")
    git(tree, "-c", "core.compression=0", "add", "--all", "--force", "--", *([] if whole else touched))
    git(tree, "commit", "--quiet", "--message", version_of(tree))
    git(tree, "tag", "--no-sign", BASE)
    for file, patch in patches.items():
        try:
            git(tree, "am", "--keep-cr", stdin=patch.mail)
        except SetupError as error:
            raise misfit(file, tree, error) from error
        if patch.new_files:
            for name in patch.new_files:
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(changes.place_of(name), tree / name)
            git(tree, "add", "--force", "--", *patch.new_files)
            git(tree, "commit", "--quiet", "--amend", "--no-edit", "--cleanup=verbatim")


def _contents(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir()) if folder.exists() else []
    except OSError as error:
        raise UsageError(f"cannot use {folder}: {error.strerror}") from error


def check_out(source: Source, changes: Changes, tree: Path) -> None:
    if _contents(tree):
        raise UsageError(f"{tree} is not empty")
    patches = _read(changes, changes.patches)
    try:
        tree.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {tree}: {error.strerror}") from error
    _fill(source, changes, patches, tree, whole=True)
    saving.remember(source.project, list(patches.values()), tree)


def _undated(mail: Path) -> str:
    return re.sub(r"^Date: .*", "", text_of(mail), count=1, flags=re.M)


def export(source: Source, changes: Changes, out: Path, series: Series | None = None) -> None:
    """Write all the patches, or those of one series with its cover letter."""
    patches = _read(changes, series.among(changes.patches) if series else changes.patches)
    present = [file for file in _contents(out) if file.suffix == ".patch"]
    if not series and changes.unnamed_files:
        names = ", ".join(str(changes.overlay / name) for name in changes.unnamed_files)
        raise UsageError(f"the series would lack {names}. Name each in a patch's New-file: line, or move it away.")
    with scratch() as tree, scratch() as made:
        cover = list[str]()
        _fill(source, changes, patches, tree, whole=False)
        if series:
            git(tree, "checkout", "--quiet", "-b", "series")
            git(tree, "config", "branch.series.description", series.cover)
            cover = ["--cover-letter", "--cover-from-description=subject"]
        git(tree, *FORMAT, "--numbered", *cover, "-o", made, BASE)
        mails = {out / file.name: file for file in made.iterdir()}
        # An edited cover letter would be lost, and `git am *.patch` would take a stray patch too.
        if others := [file.name for file in present if file not in mails or _undated(file) != _undated(mails[file])]:
            raise UsageError(f"{out} holds other patches: {', '.join(others)}. Move them away, or name another folder.")
        together.replace({place: file for place, file in mails.items() if place not in present})
