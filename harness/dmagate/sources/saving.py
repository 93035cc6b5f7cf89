"""Writes a work tree's commits back: edits as patches, and new files as plain files.

The work tree remembers what it and the checkout last had in common. Only what has changed in the work tree since
then is written, and only over a file that has not changed in the checkout.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher
from pathlib import Path

from pydantic import TypeAdapter

from dmagate.errors import UsageError
from dmagate.host import cache, files
from dmagate.sources import together
from dmagate.sources.changes import CHANGES, Changes
from dmagate.sources.commits import BASE, Commit, Patch, encoded, git, scratch

RECORD = "dmagate.json"  # in the work tree's .git


@dataclass(frozen=True)
class Record:
    project: str
    patches: list[Patch]
    files: dict[str, str]  # the version of each plain file

    def write(self, file: Path) -> None:
        files.write_atomically(file, json.dumps(asdict(self)).encode())


def _version(file: Path | None) -> str | None:
    """A digest of its bytes and of whether it is a program, which a patch never is."""
    if file is None or not os.path.lexists(file):
        return None
    if not file.is_file():
        return "not a file"
    return cache.key(file.read_bytes(), str(file.suffix != ".patch" and os.access(file, os.X_OK)))


def _git_folder(tree: Path) -> Path:
    return Path(git(tree, "rev-parse", "--absolute-git-dir").strip())


class Branch:
    """A work tree's commits, with their plain files copied out into `folder`."""

    def __init__(self, tree: Path, known: Sequence[Patch], folder: Path) -> None:
        self.commits = [Commit(tree, each) for each in git(tree, "rev-list", "--reverse", f"{BASE}..HEAD").split()]
        # A diff that adds a file, or edits a plain one, goes on doing so. All other edits are folded into the file.
        in_diffs = {name for patch in known for name in patch.files}
        in_diffs_only = in_diffs - {name for patch in known for name in patch.new_files}
        plain = set(Commit(tree, "HEAD").added(BASE)) - in_diffs_only
        adders = {name: commit for commit in self.commits for name in commit.added() if name in plain}
        self._new_files = {commit: [name for name in adders if adders[name] == commit] for commit in self.commits}
        self._folded = plain - in_diffs
        Commit(tree, "HEAD").copy_out(self._folded, folder)
        for name in plain & in_diffs:
            adders[name].copy_out([name], folder)
        self.files = {name: folder / name for name in sorted(plain)}
        if odd := [name for name, file in self.files.items() if re.search(r"\s", name) or not _is_plain(file)]:
            raise UsageError(f"a new file cannot be a link, or have a space in its name: {', '.join(odd)}")

    @property
    def versions(self) -> dict[str, str]:
        return {name: str(_version(file)) for name, file in self.files.items()}

    def has_edits(self, commit: Commit, patch: Patch) -> bool:
        return commit.has_edits_of(patch, {*self._folded, *self._new_files[commit]})

    def equals(self, commit: Commit, patch: Patch) -> bool:
        return (
            set(patch.new_files) == set(self._new_files[commit])
            and patch.message(commit.tree) == commit.message
            and self.has_edits(commit, patch)
        )

    def as_patch(self, commit: Commit) -> Patch:
        return commit.as_patch({*self._folded, *self._new_files[commit]}, self._new_files[commit])


def _is_plain(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


def remember(project: str, patches: list[Patch], tree: Path) -> None:
    with scratch() as folder:
        Record(project, patches, Branch(tree, patches, folder).versions).write(_git_folder(tree) / RECORD)


def _recall(project: str, present: Sequence[Patch], tree: Path) -> Record:
    """A work tree with no record has in common with the checkout what it can be seen to have once held."""
    if (file := _git_folder(tree) / RECORD).exists():
        try:
            return TypeAdapter(Record).validate_python(json.loads(file.read_bytes()))
        except ValueError as error:
            raise UsageError(f"{file} is damaged. Remove it, and save again.") from error

    history = [Commit(tree, each) for each in git(tree, "rev-list", "--reflog", "HEAD", f"^{BASE}").split()]
    messages = {commit: commit.message for commit in history}
    patches = []
    for patch in present:
        message, named = patch.message(tree), set(patch.new_files)
        alike = (commit for commit in history if messages[commit] == message and named <= set(commit.added()))
        if any(commit.has_edits_of(patch, named) for commit in alike):
            patches.append(patch)
    if present and not patches:
        raise UsageError(f"{tree} is not a work tree of {project}: it has never held one of its patches")
    held = {}
    for name in (name for patch in patches for name in patch.new_files):
        if (place := CHANGES[project].place_of(name)).is_file():
            blob = git(tree, "hash-object", place).strip()
            if git(tree, "log", "-1", "--reflog", f"--find-object={blob}", "HEAD", f"^{BASE}", "--", name):
                held[name] = str(_version(place))
    return Record(project, patches, held)


def _check(tree: Path) -> None:
    if not (tree / ".git").exists() or not git(tree, "tag", "--list", BASE):
        raise UsageError(f"{tree} was not made by `dmagate tree checkout`")
    if git(tree, "status", "--porcelain", "--untracked-files=normal").strip():
        raise UsageError(f"{tree} has changes that are not committed")
    if not git(tree, "branch", "--show-current").strip() or (_git_folder(tree) / "rebase-apply").exists():
        raise UsageError(f"{tree} is on no branch, or in a rebase or `git am`, so commits may be missing. Finish that.")
    if git(tree, "rev-list", "-1", f"HEAD..{BASE}") or git(tree, "rev-list", "-1", "--merges", f"{BASE}..HEAD"):
        raise UsageError(f"the commits of {tree} are not one line from the tag {BASE}. Rebase them onto it.")


def _pair(branch: Branch, known: Sequence[Patch], present: Sequence[Patch], tree: Path) -> dict[Commit, str]:
    """The file of each commit that has one: the patch with its subject, or else with its edits."""
    free = {patch.name: patch for patch in known}
    free |= {patch.name: patch for patch in present if patch.name not in free}
    subjects = {name: patch.message(tree)[0] for name, patch in free.items()}
    wanted = {commit: commit.message[0] for commit in branch.commits}
    paired: dict[Commit, str] = {}

    def has_subject(commit: Commit, patch: Patch) -> bool:
        return subjects[patch.name] == wanted[commit]

    for fits in (has_subject, branch.has_edits):
        for commit in branch.commits:
            if commit not in paired and (name := next((name for name in free if fits(commit, free[name])), None)):
                paired[commit] = free.pop(name).name
    return paired


def _between(low: str, high: str | None, title: str, taken: Collection[str]) -> str | None:
    """A name that sorts between two others. Where no number is free, 0003a follows 0003."""
    number = low.partition("-")[0]
    choices = [f"{int(number or 0) + 1:04}"] if not number or number.isdecimal() else []
    choices += [number[:-1] + chr(ord(number[-1]) + 1)] if re.search(r"\d[a-y]$", number) else []
    choices += [f"{number}a", f"{number}0"] if number else ["0000"]
    above = high.partition("-")[0] if high else None
    names = (f"{each}-{title}" for each in choices if above is None or each < above)
    return next((name for name in names if low < name and name not in taken), None)


def _in_order(patches: Sequence[Patch], is_new: Sequence[bool]) -> list[str]:
    """File names that sort as the commits do, with as few changed as can be."""
    old = [None if new else patch.name for patch, new in zip(patches, is_new, strict=True)]
    taken = set(filter(None, old))
    runs = SequenceMatcher(None, old, sorted(taken), autojunk=False).get_matching_blocks()
    kept = {at: patches[at].name for run in runs for at in range(run.a, run.a + run.size)}
    names = [""]
    for at, patch in enumerate(patches):
        title = patch.name if is_new[at] else patch.name.split("-", 1)[-1]
        name = kept.pop(at, None)
        while not name and not (name := _between(names[-1], min(kept.values(), default=None), title, taken)):
            del kept[min(kept)]
        names.append(name)
    return names[1:]


def _patches(branch: Branch, paired: dict[Commit, str], written: Sequence[Patch]) -> list[Patch]:
    """A commit that has not changed keeps the text that it has."""
    found = []
    for commit in branch.commits:
        versions = (patch for patch in dict.fromkeys(written) if patch.name == paired.get(commit))
        patch = next((each for each in versions if branch.equals(commit, each)), None) or branch.as_patch(commit)
        found.append(Patch(paired.get(commit, patch.name), patch.text))
    names = _in_order(found, [commit not in paired for commit in branch.commits])
    return [Patch(name, patch.text) for name, patch in zip(names, found, strict=True)]


def _laid_out(patches: Sequence[Patch], folder: Path) -> dict[str, Path]:
    for patch in patches:
        (folder / patch.name).write_bytes(encoded(patch.text))
    return {patch.name: folder / patch.name for patch in patches}


class Plan:
    """What to put where, with None for a file that goes, and which places have changed in the checkout."""

    def __init__(self) -> None:
        self.writes: dict[Path, Path | None] = {}
        self.conflicts: set[Path] = set()

    def put(self, place: Path, common: str | None, new: Path | None) -> None:
        if _version(new) not in (common, now := _version(place)):
            self.writes[place] = new
            if now != common:
                self.conflicts.add(place)


def _plan_files(plan: Plan, changes: Changes, common: dict[str, str], wanted: dict[str, Path]) -> None:
    for name, file in wanted.items():
        place = changes.place_of(name)
        if name not in common and _version(place) != _version(file):
            place = changes.overlay / name  # never over the other kernel's file of that name
        plan.put(place, common.get(name), file)
    for name in common.keys() - wanted.keys():
        plan.put(place := changes.overlay / name, common[name], None)
        for other in CHANGES.values():
            if place in plan.writes and other.shared == changes.overlay and Path(name) in other.shared_files:
                plan.put(other.overlay / name, None, place)


def save(project: str, tree: Path) -> None:
    _check(tree)
    changes, plan = CHANGES[project], Plan()
    present = [Patch.read(file) for file in changes.patches]
    common = _recall(project, present, tree)
    if common.project != project:
        raise UsageError(f"{tree} is a work tree of {common.project}, not of {project}")

    with scratch() as plain, scratch() as old, scratch() as new, scratch() as own:
        branch = Branch(tree, common.patches, plain)
        paired = _pair(branch, common.patches, present, tree)
        patches = _patches(branch, paired, [*common.patches, *present])
        before, after = _laid_out(common.patches, old), _laid_out(patches, new)
        for name in before | after:
            plan.put(changes.patch_folder / name, _version(before.get(name)), after.get(name))
        _plan_files(plan, changes, common.files, branch.files)
        # A patch of the checkout's alone that has a commit's subject would otherwise be applied twice.
        plan.conflicts |= {changes.patch_folder / name for name in paired.values() if name not in before | after}
        if plan.conflicts:
            raise UsageError(
                f"nothing was saved, since these files have changed both here and in {tree}:\n"
                + "".join(f"  {place}\n" for place in sorted(plan.conflicts))
                + "Make each the same on both sides, or carry your commits to a new `dmagate tree checkout`."
            )
        Record(project, patches, branch.versions).write(own / RECORD)
        together.replace(plan.writes | {_git_folder(tree) / RECORD: own / RECORD})
