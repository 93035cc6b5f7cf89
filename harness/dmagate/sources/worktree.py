"""Turns the project's changes into a git work tree, and back, and into a series for upstream."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.host import commands
from dmagate.sources.changes import NEW_FILE, Changes, misfit, version_of
from dmagate.sources.origin import Source
from dmagate.sources.series import Series

BASE = "dmagate-base"
AUTHOR = ("-c", "user.name=dmagate developers", "-c", "user.email=dmagate@example.invalid")
FORMAT = ("format-patch", "--quiet", "--zero-commit", "--no-signature", "--no-numbered", "--abbrev=12")


def _git(tree: Path, *arguments: str | Path, stdin: str = "") -> str:
    return commands.output(["git", *AUTHOR, "-c", "commit.gpgsign=false", *arguments], cwd=tree, stdin=stdin.encode())


def _touched(patches: Sequence[Path]) -> list[str]:
    return sorted({name for patch in patches for name in re.findall(r"^--- a/(\S+)", patch.read_text(), re.M)})


def _start(source: Source, tree: Path, tracked: Sequence[str] = ()) -> None:
    """Commit the upstream files, by default all of them."""
    source.unpack(tree)
    _git(tree, "init", "--quiet")
    _git(tree, "-c", "core.compression=0", "add", "--all", "--force", "--", *tracked)
    _git(tree, "-c", "gc.auto=0", "commit", "--quiet", "--message", version_of(tree))
    _git(tree, "tag", BASE)
    _git(tree, "config", "gc.auto", "0")


def _commit(changes: Changes, patches: Sequence[Path], tree: Path) -> None:
    for patch in patches:
        text = patch.read_text()
        try:
            _git(tree, "am", stdin=NEW_FILE.sub("", text))
        except SetupError as error:
            raise misfit(patch, tree, error) from error
        if names := NEW_FILE.findall(text):
            for name in names:
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(changes.place_of(name), tree / name)
            _git(tree, "add", "--force", *names)
            _git(tree, "commit", "--quiet", "--amend", "--no-edit")


def check_out(source: Source, changes: Changes, tree: Path) -> None:
    """Each patch becomes a commit that also holds its new files."""
    if tree.exists() and any(tree.iterdir()):
        raise UsageError(f"{tree} is not empty")
    tree.mkdir(parents=True, exist_ok=True)
    _start(source, tree)
    _commit(changes, changes.patches, tree)


def save(changes: Changes, tree: Path) -> None:
    """Write the commits back: edits as patches, and new files as plain files."""
    if not (tree / ".git").exists() or not _git(tree, "tag", "--list", BASE):
        raise UsageError(f"{tree} was not made by `dmagate tree checkout`")
    if _git(tree, "status", "--porcelain").strip():
        raise UsageError(f"{tree} has changes that are not committed")

    def added(*revisions: str) -> list[str]:
        return _git(tree, "diff", "--name-only", "--no-renames", "--diff-filter=A", *revisions).split()

    new_files, patches = added(BASE, "HEAD"), {}
    for number, commit in enumerate(_git(tree, "rev-list", "--reverse", f"{BASE}..HEAD").split(), 1):
        with tempfile.TemporaryDirectory() as scratch:
            paths = [".", *(f":!{name}" for name in new_files)]
            _git(tree, *FORMAT, f"--start-number={number}", "-o", scratch, f"{commit}~..{commit}", "--", *paths)
            if not (made := list(Path(scratch).iterdir())):
                raise UsageError(f"commit {commit[:12]} touches only new files; fold it into the one that adds them")
            trailers = "".join(f"New-file: {name}\n" for name in added(f"{commit}~", commit) if name in new_files)
            message, _, diff = made[0].read_text().partition("\n---\n")
            patches[made[0].name] = message + ("\n\n" if trailers else "\n") + f"{trailers}---\n{diff}"

    places = {name: changes.place_of(name) for name in new_files}
    for stale in (*changes.patch_folder.glob("*.patch"), *(changes.overlay / name for name in changes.own_files)):
        stale.unlink()
    for name, text in patches.items():
        (changes.patch_folder / name).write_text(text)
    for name, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tree / name, place)


def export(source: Source, changes: Changes, out: Path, series: Series | None = None) -> None:
    """Write all the patches, or those of one series with its cover letter."""
    patches = series.among(changes.patches) if series else changes.patches
    with tempfile.TemporaryDirectory(prefix="dmagate-tree-") as scratch:
        tree, cover = Path(scratch), list[str]()
        _start(source, tree, _touched(patches))
        _commit(changes, patches, tree)
        if series:
            _git(tree, "checkout", "--quiet", "-b", "series")
            _git(tree, "config", "branch.series.description", series.cover)
            cover = ["--cover-letter", "--cover-from-description=subject"]
        _git(tree, *FORMAT, "--numbered", *cover, "-o", out.absolute(), BASE)
