"""What a source file tells of a function that the compiler has merged into its callers."""

import re
from collections.abc import Callable, Sequence

from dmagate.sources import outline

LEAVES = re.compile(r"\b(return|goto)\b|^\s*#\s*if")


class Source:
    def __init__(self, lines: Sequence[str]) -> None:
        self.lines, code = lines, outline.without_comments(lines)
        found = outline.definitions(code)
        self.owners = outline.owners(code, found)
        self._code = code
        self._functions = {each.owner: code[each.lines.start : each.lines.stop] for each in found if each.owner}

    def _users(self, name: str) -> list[str] | None:
        """The functions that call a static one. None if anything else may lead to it."""
        if name not in self._functions or "static" not in outline.tokens(self._functions[name][:2]):
            return None
        users, mention = dict[outline.Owner, None](), re.compile(rf"(?<![\w.>]){name}\b(\s*\()?")
        for line, owner in zip(self._code, self.owners, strict=True):
            for found in mention.finditer(line) if name in line and owner != name else ():
                if not found[1] or not (owner or line.startswith(("static", name))):
                    return None
                users[owner] = None
        return [each for each in users if each]

    def _always_calls(self, caller: str, name: str) -> bool:
        call = re.compile(rf"\t(return |if \(!?|\w[\w>.* -]* = )?{name}\(")
        for line in self._functions[caller]:
            if call.match(line):
                return True
            if LEAVES.search(line):
                return False
        return False

    def ran(self, name: str, seen: Callable[[str], bool | None], asking: tuple[str, ...] = ()) -> bool | None:
        """None if it cannot be known. `seen` says whether a function's symbol ran, and None if it has none."""
        if (own := seen(name)) or name in asking:
            return own
        users = self._users(name)
        callers = {each: self.ran(each, seen, (*asking, name)) for each in users or ()}
        if any(ran and self._always_calls(each, name) for each, ran in callers.items()):
            return True
        called = set(outline.tokens(self._functions.get(name, ()))) & self._functions.keys()
        if any(seen(each) and self._users(each) == [name] for each in called):
            return True
        return False if callers and all(ran is False for ran in callers.values()) else own
