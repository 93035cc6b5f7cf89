"""Works out, for each function that --diff changes, whether it ran."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from posixpath import normpath

from dmagate.cell.coverage import Coverage
from dmagate.guest.extents import Function
from dmagate.guest.symbols import is_entry
from dmagate.machine.code import Unit
from dmagate.results.coverage import Change, Fate, Role
from dmagate.sources.callers import Source
from dmagate.sources.diffs import C, Diff, Edit
from dmagate.sources.outline import OUTSIDE, Owner

STEP = 2  # bytes between the addresses that are looked up; no line's code is shorter
IN_TREE = {"arch", "block", "Documentation", "drivers", "fs", "include", "kernel", "lib", "mm", "net", "sound", "tools"}
DEBUG = "give a build with CONFIG_DEBUG_INFO"


@dataclass(frozen=True)
class Diffed:
    diff: Diff
    units: Sequence[Unit]  # of all shards

    @property
    def paths(self) -> list[str]:
        """For `guards.touched`: the changed files, and for each that is tested code, one where Linux has that."""
        owners = {name for path, edits in self.diff.edits.items() for name in _owners(path, edits, self.units, ())}
        return [*self.diff.edits, *(file for unit in self.units if unit.name in owners for file in unit.files[:1])]


def _same(file: str, other: str) -> bool:
    """A patch and a compiler each have their own way to a file. Outside the kernel's tree, only its name is sure."""
    parts = PurePosixPath(file).parts
    return PurePosixPath(normpath(other)).parts[-(kept := 2 if IN_TREE & {*parts} else 1) :] == parts[-kept:]


class _File:
    """One that the patch changes."""

    def __init__(self, path: str, edits: Sequence[Edit], functions: Sequence[Function], coverage: Coverage) -> None:
        self._path, self._edits, self._coverage = path, edits, coverage
        self._header = path.endswith(".h")
        self._functions = [each for each in functions if self._header or not each.file or _same(path, each.file)]
        self._named: dict[str, list[Function]] = defaultdict(list)
        for each in self._functions:
            self._named[each.name].append(each)
        self._added = {edit.line: edit.text for edit in edits if edit.text is not None}

    def _read(self, trees: Sequence[Path]) -> Source | None:
        parts = PurePosixPath(self._path.lstrip("/")).parts
        tails = [parts[at:] for at in range(len(parts)) if not at or parts[at] in IN_TREE]
        found = next(filter(Path.is_file, (tree.joinpath(*tail) for tree in trees for tail in tails)), None)
        return Source(found.read_text("utf-8-sig", "replace").split("\n")) if found else None

    def _holds_patch(self, source: Source) -> bool:
        return {*self._added.values()} <= {*source.lines}

    @cached_property
    def _built(self) -> Source | None:
        """The file in the tree that the kernel was built from."""
        vmlinux = self._coverage.kernel.vmlinux
        in_module = any(each.module for each in self._functions)  # which may have been built elsewhere
        found = self._read([vmlinux.parent / "source", vmlinux.parent]) if vmlinux else None
        return None if found and in_module and not self._holds_patch(found) else found

    @cached_property
    def _source(self) -> Source | None:
        found = self._built or self._read([Path()])
        return found if found and self._holds_patch(found) else None

    @cached_property
    def _numbered_alike(self) -> bool:
        """False if the patch is known to have applied at other lines than it names."""
        source = self._source
        return not source or all([*source.lines[at - 1 : at]] == [text] for at, text in self._added.items())

    @cached_property
    def _compiled(self) -> dict[tuple[str, int], bool]:
        """By the debug information: each function and line of the file that has code, and whether any of that ran."""
        functions, found = self._functions, defaultdict[tuple[str, int], bool](bool)
        entries = self._coverage.frames((each, 0) for each in functions)
        functions = [
            each for (each, _), frames in entries.items() if self._header or _same(self._path, frames[-1].file)
        ]
        places = [(each, at) for each in functions for at in range(0, each.size, STEP)]
        same = dict[str, bool]()
        for place, frames in self._coverage.frames(places).items():
            for function, file, line in frames:
                if same[file] if file in same else same.setdefault(file, _same(self._path, file)):
                    found[function, line] |= self._coverage.ran(*place)
        return found

    def _owner(self, edit: Edit) -> Owner:
        """A hunk may not show which function it lies in."""
        if self._source and self._numbered_alike and (edit.owner is None or edit.text is not None):
            return next(iter(self._source.owners[edit.line - 1 :]), OUTSIDE)
        if edit.owner is None and self._numbered_alike:
            return next((function for function, line in self._compiled if line == edit.line), None)
        return edit.owner

    def _seen(self, name: str) -> bool | None:
        """Each copy of a header's function is that function. Two of another file's are two files' own."""
        pieces = self._named.get(name, [])
        ran = [self._coverage.ran(each) for each in pieces]
        labels = [each.label for each in pieces if is_entry(each.label)]
        if not self._header and len(labels) > len({*labels}) and any(ran) and not all(ran):
            return None
        return any(ran) if pieces else None

    def _fate(self, name: str) -> tuple[Fate, str]:
        if not self._functions:
            return Fate.NEVER_RAN, "no guest ran any of its file"
        if self._built and not self._source:
            return Fate.UNKNOWN, "the kernel's own source does not have the patch"
        if compiled := [ran for (function, _), ran in self._compiled.items() if function == name]:
            ran: bool | None = any(compiled)
        elif self._source and not self._header:
            ran = self._source.ran(name, self._seen)
        else:
            ran = self._seen(name)
        if ran is not None:
            return Fate.RAN if ran else Fate.NEVER_RAN, ""
        if name in self._named:
            return Fate.UNKNOWN, f"several functions have that name, and only some ran; {DEBUG}"
        if self._compiled:
            return Fate.UNKNOWN, "the running kernel has no code for it: it is not built, or is __init and was freed"
        return Fate.UNKNOWN, f"it has no symbol: it is inlined, not built, or __init; {DEBUG}, or mark it noinline"

    def changes(self) -> Iterator[Change]:
        by_owner: dict[Owner, list[Edit]] = defaultdict(list)
        for edit in self._edits:
            by_owner[self._owner(edit)].append(edit)
        for owner, edits in by_owner.items():
            if owner is None:
                why = "the patch does not name its function; make it with `git diff`, or run in the patched tree"
                yield Change(file=self._path, function=f"line {edits[0].line}", fate=Fate.UNKNOWN, why=why)
            elif owner == OUTSIDE:
                yield Change(file=self._path, fate=Fate.NO_FUNCTION)
            else:
                fate, why = self._fate(owner)
                added = sorted({edit.line for edit in edits if edit.text is not None}) if self._numbered_alike else []
                lines = {at: self._compiled[owner, at] for at in added if (owner, at) in self._compiled}
                ran, not_run = ([at for at in lines if lines[at] is wanted] for wanted in (True, False))
                yield Change(file=self._path, function=owner, fate=fate, why=why, lines_ran=ran, lines_not_run=not_run)


def _owners(path: str, edits: Sequence[Edit], units: Sequence[Unit], functions: Iterable[Function]) -> set[str]:
    """The units whose code a file is. A driver from outside the kernel's tree is known by its name or its functions."""
    parts, names = PurePosixPath(path).parts, {edit.owner for edit in edits}
    if owning := {unit.name for unit in units if unit.owns(path)}:
        return {unit.name for unit in units} if "include" in parts else owning
    drivers = [unit for unit in units if unit.role is Role.DRIVER and path.endswith(C)]
    possible = {unit.name for unit in drivers if not IN_TREE & {*parts} or not (unit.files or unit.folders)}
    words = [part.partition(".")[0].replace("-", "_") for part in parts]
    named = {name for name in possible if any(f"{word}_".startswith(f"{name}_") for word in words)}
    return named | {each.unit for each in functions if each.unit in possible and each.name in names}


def changes(diffed: Diffed, coverage: Coverage) -> Iterator[Change]:
    for path, edits in diffed.diff.edits.items():
        if owners := _owners(path, edits, diffed.units, coverage.functions):
            functions = [each for each in coverage.functions if each.unit in owners]
            yield from _File(path, edits, functions, coverage).changes()
        else:
            yield Change(file=path, fate=Fate.NOT_TESTED)
