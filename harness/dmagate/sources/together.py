"""Replaces several files, all of them or none."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from dmagate.errors import SetupError


def replace(sources: Mapping[Path, Path | None]) -> None:
    """Copy each source to its place, or remove the place if it has none."""
    try:
        with ExitStack() as undo, ExitStack() as staging:
            # All that needs room on a disk comes first, so that going on, or back, takes only renames.
            staged = {}
            for place, source in sources.items():
                for parent in reversed(place.parents):
                    if not parent.exists():
                        parent.mkdir()
                        undo.callback(parent.rmdir)
                staged[place] = Path(staging.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=place.parent)))
                if source:
                    shutil.copy(source, staged[place] / "new")
                if place.exists():
                    shutil.copy2(place, staged[place] / "old", follow_symlinks=False)
            try:
                for place, folder in staged.items():
                    _move(folder / "new", place)
            except BaseException:
                for each, folder in staged.items():
                    if not (folder / "new").exists():
                        _move(folder / "old", each)
                raise
            undo.pop_all()
    except OSError as error:
        raise SetupError(f"nothing was written, since {place} cannot be: {error.strerror}") from error


def _move(file: Path, place: Path) -> None:
    if os.path.lexists(file):
        file.replace(place)
    else:
        place.unlink(missing_ok=True)
