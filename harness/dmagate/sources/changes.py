"""This project's changes to an upstream tree: patches to its files, and new files laid over it."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dmagate.errors import SetupError
from dmagate.host import cache, commands, paths
from dmagate.sources import upstream

MAINLINE = paths.GUEST_KERNEL / "mainline"
FIXES = paths.GUEST_KERNEL / "fixes"
# A patch's message ends with one such line for each new file that belongs to it.
NEW_FILE = re.compile(r"^New-file: (\S+)\n", re.M)


def version_of(tree: Path) -> str:
    if (tree / "VERSION").is_file():
        return "QEMU " + (tree / "VERSION").read_text().strip()
    numbers = re.findall(r"^(?:VERSION|PATCHLEVEL|SUBLEVEL) = (\d+)", (tree / "Makefile").read_text(), re.M)
    return "Linux " + ".".join(numbers)


def misfit(patch: Path, tree: Path, error: SetupError) -> SetupError:
    version = version_of(tree)
    project = "mainline" if patch.is_relative_to(MAINLINE) or patch.parent == FIXES else version.split()[0].lower()
    pinned = upstream.URLS[project].rpartition("/")[2]
    return SetupError(
        f"{patch.name} does not apply to {version}.\n{error}\n"
        f"To pin a version that works, set DMAGATE_{project.upper()}_SOURCE to `upstream`, which fetches {pinned}, "
        "or to the path of that file."
    )


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + ".partial")
    shutil.copy(source, partial)
    partial.replace(target)


@dataclass(frozen=True)
class Changes:
    patch_folder: Path
    overlay: Path
    extra_patches: tuple[Path, ...] = ()
    shared: Path | None = None  # another tree's overlay, with the files that the patches name and this one lacks
    left_out: tuple[Path, ...] = ()  # patches of the folder

    @property
    def patches(self) -> list[Path]:
        return [*sorted(set(self.patch_folder.glob("*.patch")) - set(self.left_out)), *self.extra_patches]

    @property
    def own_files(self) -> list[Path]:
        return [file.relative_to(self.overlay) for file in cache.files_in(self.overlay)]

    @property
    def named_files(self) -> list[Path]:
        return [Path(name) for patch in self.patches for name in NEW_FILE.findall(patch.read_text(errors="replace"))]

    @property
    def unnamed_files(self) -> list[Path]:
        """They are built, and belong to no commit."""
        return sorted(set(self.own_files) - set(self.named_files))

    @property
    def shared_files(self) -> list[Path]:
        return sorted(set(self.named_files) - set(self.own_files)) if self.shared else []

    @property
    def new_files(self) -> list[Path]:
        return [*self.own_files, *self.shared_files]

    def place_of(self, name: str | Path) -> Path:
        """Where a new file is kept."""
        is_shared = self.shared and (self.shared / name).exists() and not (self.overlay / name).exists()
        return (self.shared if self.shared and is_shared else self.overlay) / name

    @property
    def key(self) -> str:
        return cache.key(*self.patches, self.overlay, *map(self.place_of, self.shared_files))

    def apply(self, tree: Path, originals: Path) -> None:
        """Bring `tree` up to date, touching only the files whose content changes, so that make stays quick.

        `originals` remembers each file as upstream had it, or as empty if upstream had none. A file is
        put there before it is first changed, which makes an interrupted call safe to repeat.
        """
        names = set(self.new_files)
        for patch in self.patches:
            names.update(map(Path, re.findall(r"^\+\+\+ b/(\S+)", patch.read_text(errors="replace"), re.M)))
        originals.mkdir(exist_ok=True)
        for name in names:
            if not (originals / name).exists():
                _copy(tree / name if (tree / name).exists() else Path("/dev/null"), originals / name)

        with tempfile.TemporaryDirectory(prefix="dmagate-patch-") as scratch:
            shutil.copytree(originals, scratch, dirs_exist_ok=True)
            for name in self.new_files:
                _copy(self.place_of(name), Path(scratch, name))
            for patch in self.patches:
                try:
                    commands.output(["patch", "-p1", "--force", "--input", patch], cwd=Path(scratch))
                except SetupError as error:
                    raise misfit(patch, tree, error) from error
            for original in cache.files_in(originals):
                name = original.relative_to(originals)
                wanted, present = Path(scratch, name), tree / name
                if not wanted.exists() or not wanted.stat().st_size:
                    present.unlink(missing_ok=True)
                elif not present.exists() or present.read_bytes() != wanted.read_bytes():
                    _copy(wanted, present)


CHANGES = {
    "linux": Changes(paths.GUEST_KERNEL / "patches", paths.GUEST_KERNEL / "src"),
    "mainline": Changes(MAINLINE / "patches", MAINLINE / "src", shared=paths.GUEST_KERNEL / "src"),
    "qemu": Changes(paths.QEMU_PATCHES, paths.MALICIOUS_NIC / "qemu"),
}
