"""Tells to which function each line of C belongs, in a whole file or in a hunk's few lines of one.

No parser takes a fragment, or the kernel's macros. This goes by the layout that all of Linux has: a definition begins
in the first column, and ends with a brace there.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

OUTSIDE = ""  # data, macros and declarations
Owner = str | None  # a function's name, or OUTSIDE. None if the lines do not tell.

_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_COMMENT = re.compile(rf"({_STRING})|/\*.*?(?:\*/|\Z)|//[^\n]*", re.S)
_TOKEN = re.compile(rf"{_STRING}|\w+|[-+&|<>=!*/%^]+|\S")
_LABEL = re.compile(r"\w+\s*:")
_ANNOTATION = re.compile(r"__(acquires|releases|must_hold)\b")
_ATTRIBUTE = re.compile(r"\b__(attribute__|printf|scanf|aligned|section|\w*alloc_size)\s*\(([^()]|\(.*?\))*\)")


def without_comments(lines: Sequence[str]) -> list[str]:
    """The lines may begin and end inside a comment."""
    text = "\n".join(lines)
    unquoted = re.sub(_STRING, "", text)
    closed_first = "*/" in unquoted.partition("/*")[0]
    starred = all(re.match(r"\s* \*(\s|$)", line) for line in lines)
    text = f"/* {text}" if closed_first or starred else text
    kept = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n") or " ", text)
    return kept.split("\n") if lines else []


def tokens(lines: Sequence[str]) -> list[str]:
    return _TOKEN.findall("\n".join(lines))


def _named_by(head: str) -> Owner:
    """`head` is the start of a definition or a declaration."""
    head = _ATTRIBUTE.sub("", head)
    before, brace, _ = head.partition("{")
    if "=" in before.partition("(")[0] or re.search(r"\)\s*=", before) or (not brace and ";" in before):
        return OUTSIDE
    if called := re.search(r"(\w+)\s*\((?!\s*\*)", before):
        return called[1] if brace or not called[1].isupper() else OUTSIDE
    return OUTSIDE if brace else None


@dataclass
class Definition:
    """What begins in the first column, up to its end."""

    lines: range
    owner: Owner
    begun: bool  # its first line is among those that were given
    ended: bool


def _directives(code: Sequence[str]) -> set[int]:
    found: set[int] = set()
    for at, line in enumerate(code):
        if line.lstrip().startswith("#") or line.endswith("\\") or (at - 1 in found and code[at - 1].endswith("\\")):
            found.add(at)
    return found


def _begins(line: str) -> bool:
    return bool(re.match(r"[A-Za-z_]", line)) and not _LABEL.match(line)


def definitions(code: Sequence[str], heading: str | None = None) -> list[Definition]:
    """`code` has no comments. `heading` is what a hunk's header quotes from before it, and None for a whole file."""
    directives = _directives(code)
    rest = [(at, line.rstrip()) for at, line in enumerate(code) if line.strip() and at not in directives]
    found: list[Definition] = []
    text = heading or ""
    # Only code that cannot begin a definition shows that the one in the header has not ended before the hunk.
    if heading is not None and rest and not _begins(rest[0][1]):
        found.append(Definition(range(0), None, begun=False, ended=False))
    for at, line in rest:
        # A macro that makes a definition needs no semicolon, and a hunk may begin with the end of a declaration.
        between = _begins(line) and not _ANNOTATION.match(line) and "{" not in text
        if between and found and not found[-1].ended and _ATTRIBUTE.sub("", text).endswith((")", ";")):
            found[-1].ended, found[-1].owner = True, OUTSIDE
        if not found or found[-1].ended:
            found.append(Definition(range(at, at), None, begun=True, ended=False))
            text = ""
        last, text = found[-1], f"{text} {line}"
        last.lines = range(last.lines.start, at + 1)
        if last.begun:
            one_line = _begins(line) and line.endswith(("}", "};"))
            last.ended = line.startswith("}") or one_line or ("{" not in text and line.endswith(";"))
            last.owner = last.owner if "{" in text.removesuffix(line) else _named_by(text)
        else:
            last.ended = line.startswith("}")
            last.owner = OUTSIDE if last.ended and line != "}" else _named_by(heading or "")
        last.ended |= last.owner == OUTSIDE and line.endswith("};") and text.count("{") == text.count("}")
    if found and not found[-1].ended:
        found[-1].lines = range(found[-1].lines.start, len(code))
    return found


def owners(code: Sequence[str], found: Sequence[Definition]) -> list[Owner]:
    each_line: list[Owner] = [OUTSIDE] * len(code)
    for definition in found:
        each_line[definition.lines.start : definition.lines.stop] = [definition.owner] * len(definition.lines)
    return each_line
