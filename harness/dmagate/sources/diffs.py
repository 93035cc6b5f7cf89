"""Reads the patches of --diff: which files they touch, and which lines of which functions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from posixpath import normpath

from unidiff.constants import DEV_NULL, RE_PATCH_FILE_PREFIX
from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, Line, PatchedFile, PatchSet

from dmagate.errors import UsageError
from dmagate.host.files import read_text
from dmagate.sources import outline
from dmagate.sources.outline import OUTSIDE, Owner

MAX_SIZE = 256 << 20
C = (".c", ".h")
# A mail's message may quote another patch.
MESSAGE = re.compile(r"^From [0-9a-f]{40,64} .*?(?=^diff --git |\Z)", re.M | re.S)
# As copying from a terminal leaves it
PADDED_NAME = re.compile(r"^((?:diff --git|---|\+\+\+|rename|copy|new file|deleted file) .*\S)[ \t]+$", re.M)
NO_HUNK = re.compile(r"^--- .*\n\+\+\+ (.*)\n(?!@@ -\d)", re.M)


@dataclass(frozen=True)
class Edit:
    owner: Owner
    line: int  # in the file as the last patch leaves it
    text: str | None  # None if code was only taken out before this line


@dataclass
class Diff:
    edits: dict[str, list[Edit]]  # by file. One that is gone, or whose code is as it was, has none.


class _Side:
    """A hunk's lines as they were, or as they become."""

    def __init__(self, lines: Sequence[Line], heading: str) -> None:
        code = outline.without_comments([line.value.rstrip("\n") for line in lines])
        self.definitions = outline.definitions(code, heading)
        self.code = dict(zip(map(id, lines), code, strict=True))
        self.owner = dict(zip(map(id, lines), outline.owners(code, self.definitions), strict=True))

    def tokens(self, lines: Sequence[Line]) -> list[str]:
        return outline.tokens([self.code.get(id(line), "") for line in lines])

    @property
    def begun(self) -> set[Owner]:
        return {each.owner for each in self.definitions if each.begun}


def _edits(hunk: Hunk, old: _Side, new: _Side) -> Iterator[Edit]:
    """A line that the patch keeps has changed too if it has come into a comment, or out of one."""
    at = hunk.target_start + (not hunk.target_length)
    lines = [line for line in hunk if line.is_context or line.is_added or line.is_removed]
    for _, group in groupby(lines, lambda line: id(line) if line.is_context else 0):
        block = list(group)
        changed = old.tokens(block) != new.tokens(block)
        for line in block:
            if changed and old.tokens([line]):
                yield Edit(old.owner[id(line)], at, None)
            if changed and new.tokens([line]):
                yield Edit(new.owner[id(line)], at, line.value.rstrip("\n"))
            at += not line.is_removed


def _moved(edit: Edit, file: PatchedFile) -> Edit:
    """Where an earlier patch's line lies after this one."""
    by, text = 0, edit.text
    for hunk in file:
        at = hunk.source_start + (not hunk.source_length)
        for line in hunk:
            by += (line.is_added and at <= edit.line) - (line.is_removed and at < edit.line)
            text = None if line.is_removed and at == edit.line else text
            at += line.is_context or line.is_removed
    return replace(edit, line=edit.line + by, text=text)


def _applied(earlier: Sequence[Edit], file: PatchedFile) -> list[Edit]:
    found = [_moved(edit, file) for edit in earlier]
    before, after, renamed = set[Owner](), set[Owner](), dict[Owner, Owner]()
    for hunk in file:
        old, new = (_Side(list(lines), hunk.section_header) for lines in (hunk.source_lines(), hunk.target_lines()))
        # A header quotes the old file, and an earlier hunk may have given that function another name.
        quoted = {each.owner: renamed.get(each.owner, each.owner) for each in old.definitions if not each.begun}
        found += [replace(edit, owner=quoted.get(edit.owner, edit.owner)) for edit in _edits(hunk, old, new)]
        last = [side.definitions[-1] for side in (old, new) if side.definitions and not side.definitions[-1].ended]
        if len(last) == 2 and last[0].owner and last[0].owner != last[1].owner:
            renamed[last[0].owner] = last[1].owner
        before, after = before | old.begun, after | new.begun
    gone = before - after - {OUTSIDE, None}
    return [edit for edit in found if edit.owner not in gone]


def _path(name: str) -> str:
    if name.startswith('"'):  # git quotes as C does
        name = name.strip('"').encode().decode("unicode_escape").encode("latin-1", "replace").decode(errors="replace")
    return normpath(RE_PATCH_FILE_PREFIX.sub("", name))


def _files(text: str, where: object) -> PatchSet:
    if not text.strip():
        raise UsageError(f"{where} is empty, so it is no patch")
    text = text.replace("\r\n" if "\n" in text else "\r", "\n")  # among other line ends, a CR is part of its line
    text = PADDED_NAME.sub(r"\1", MESSAGE.sub("", text))
    if found := NO_HUNK.search(text):
        raise UsageError(f"{where} has no plain hunk for {found[1]}. It is cut short, or is a merge's combined diff.")
    try:
        files = PatchSet(text)
    except UnidiffParseError as error:
        raise UsageError(f"{where} is a damaged patch: {str(error).strip()}") from error
    if not files:
        raise UsageError(f"{where} is not a patch as `git diff` or `diff -u` writes it, without colours")
    return files


def read(paths: Sequence[Path]) -> Diff:
    """The patches apply one after the other."""
    edits: dict[str, list[Edit]] = {}
    # A patch has the bytes of its files, which need not be UTF-8.
    for file in (each for path in paths for each in _files(read_text(path, MAX_SIZE, "replace"), path)):
        old, new = _path(file.source_file), _path(file.target_file)
        if not str(file.patch_info).startswith("diff --git") and DEV_NULL not in (old, new):
            old = new = old if old.endswith(C) and not new.endswith(C) else new  # the other name is a copy's
        earlier = edits.get(old, []) if old != DEV_NULL else []
        if "\ncopy from " not in str(file.patch_info):
            edits[old] = []
        if new.endswith(C):
            edits[new] = _applied(earlier, file)
        else:
            edits[new] = [Edit(OUTSIDE, 1, None)]
    edits.pop(DEV_NULL, None)
    return Diff(edits)
