"""The folder given as --out. It holds one result of each command, and none that could pass for a later one's."""

import argparse
import fcntl
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dmagate.audit import model
from dmagate.bench import rows
from dmagate.cell import record
from dmagate.cli.ending import complain
from dmagate.errors import SetupError, UsageError
from dmagate.host.files import write_atomically
from dmagate.reports import files
from dmagate.results import store

OUTDATED = "outdated"
SUFFIX = ".old"  # so that a CI job's **/junit.xml does not find it

_held: list[Path] = []  # the folders that this process has begun to write


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]


def _prune(out: Path, file: Path) -> None:
    with suppress(OSError):  # a folder that still holds something
        for folder in file.relative_to(out).parents[:-1]:
            (out / folder).rmdir()


def _outdated(out: Path, name: Path | str) -> Path:
    return out / OUTDATED / f"{name}{SUFFIX}"


def set_aside(out: Path, patterns: Iterable[str]) -> bool:
    found = _matching(out, patterns)
    for path in found:
        target = _outdated(out, path.relative_to(out))
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
        _prune(out, path)
    return bool(found)


def _remove(out: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink()
        _prune(out, path)


@dataclass(frozen=True)
class Output:
    """One command's files. They are named one by one, since the folder may hold the user's own too."""

    result: str
    evidence: Sequence[str]
    reports: Sequence[str] = ()

    def _is_among(self, out: Path, inputs: Iterable[Path]) -> bool:
        places = {path.resolve() for path in (out, out / self.result, _outdated(out, self.result))}
        return any(path.resolve() in places for path in inputs)

    def check(self, out: Path, baseline: Path | None) -> None:
        if out.exists() and not out.is_dir():
            raise UsageError(f"--out {out} is not a folder")
        # A second try would take the regression as known, and pass.
        if baseline and self._is_among(out, [baseline]):
            raise UsageError(f"the new results would overwrite the baseline {baseline}; copy it, or change --out")

    @contextmanager
    def held(self, out: Path) -> Iterator[None]:
        """Be the only one to write these files. Not with filelock, which leaves its file for CI to publish."""
        path = out / f".{self.result}.lock"
        _held.append(out)
        try:
            out.mkdir(parents=True, exist_ok=True)
            lock = path.open("a")
        except OSError as error:
            raise SetupError(f"cannot write {out}: {error.strerror}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())
            except (BlockingIOError, FileNotFoundError):
                ours = False
            if not ours:
                raise UsageError(f"another dmagate is writing its {self.result} to {out}; wait, or change --out")
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def retire(self, out: Path, inputs: Iterable[Path] = ()) -> bool:
        """Set an earlier command's files aside. A result that is one of the inputs stays where it is."""
        own = () if self._is_among(out, inputs) else (self.result, *self.evidence)
        moved = set_aside(out, [*self.reports, *own])
        if moved and (out / files.PAGE).exists():
            files.refresh_page(out)
        return moved

    @contextmanager
    def taken(self, out: Path) -> Iterator[None]:
        with self.held(out):
            self.retire(out)
            yield

    def drop_outdated(self, out: Path) -> None:
        patterns = (f"{name}{SUFFIX}" for name in (self.result, *self.evidence, *self.reports))
        _remove(out, _matching(out / OUTDATED, patterns))


RUN = Output(store.FILE, [f"cells/*/{name}" for name in record.FILES], [*files.RUN, files.PAGE])
BENCH = Output(rows.FILE, ["bench.csv", "bench.tex", "profiles/*.*.*.txt", *files.FIGURES], files.BENCH)
AUDIT = Output(model.FILE, ["audits/*.*/reach.json", "audits/*.*/console.log"], files.AUDIT)
BY_COMMAND = {"run": RUN, "check": RUN, "merge": RUN, "bench": BENCH, "audit": AUDIT}


def gather(out: Path, folders: Mapping[str, Path]) -> None:
    """Make `out` hold the evidence of just these cells, from the folder of each one's shard."""
    sources = {
        out / "cells" / cell / name: source
        for cell, folder in folders.items()
        for name in record.FILES
        if (source := folder / "cells" / cell / name).is_file()
    }
    for target, source in sources.items():
        write_atomically(target, source.read_bytes())
    _remove(out, (path for path in _matching(out, RUN.evidence) if path not in sources))


def after_early_end(words: Sequence[str]) -> None:
    """For a command that never reached its folder. Its options may be wrong, so they are read leniently."""
    if _held or not words or not (output := BY_COMMAND.get(words[0])):
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--out", type=Path, default=Path("dmagate-out"))
    with suppress(argparse.ArgumentError, UsageError):  # no folder is named, or another run is filling it
        given, rest = parser.parse_known_args(words[1:])
        inputs = [Path(name) for word in rest for name in (word, word.partition("=")[2]) if name]
        try:
            if given.out.is_dir():
                with output.held(given.out):
                    if output.retire(given.out, inputs):
                        complain(f"the earlier files in {given.out} were moved to {given.out / OUTDATED}")
        except (SetupError, OSError) as error:
            complain(f"the files in {given.out} are not this command's, and cannot be moved aside: {error}")
