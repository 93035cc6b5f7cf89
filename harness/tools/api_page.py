"""Prints docs/api.md, from the names that `dmagate` exports."""

import ast
import enum
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from types import ModuleType

import dmagate

HEAD = """\
# The scenario API

`make docs` writes this page from the code. Import each name from `dmagate`.
[Writing a scenario](writing-a-scenario.md) shows how they fit together. Most scenarios need only these:
"""
MAIN = {
    "Defining a scenario": ("scenario", "Weakness", "Need", "Variant", "owners", "flows", "pools", "Owner"),
    "Ending a trial": ("Effect", "Inconclusive", "Mistimed", "NotApplicable"),
    "The device": ("Adversary", "Nic", "Span"),
    "The guest": ("Guest", "Memory", "Reusable", "Network", "Flow", "Stop", "Call"),
}
MERGED = {"Guest": "Session"}  # a base that is shown as part of the class
# Public to the rest of the harness, and of no use to a scenario. So is any member that names a type of PRIVATE.
PLUMBING = {
    *("await_greeting", "submit", "collect", "encode", "close", "check", "forget", "forget_rings", "learn"),
    *("ready_for", "begin_trial", "next_packet", "tracing", "reports_before_fault", "way_out"),
    *("source_key", "where", "trials_of", "shows_its_aim", "reseed", "next_number", "parts_done", "lacked"),
    *("note", "note_canary", "note_search", "makers", "trail", "evidence"),
}
PRIVATE = re.compile(r"\b(Architecture|Device|Machine|Slot)\b")


def _contents(module: ModuleType) -> dict[str, object]:
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__}
    return {name: each for name, each in own.items() if not name.startswith("_")}


def _signature(node: ast.FunctionDef) -> str:
    """As it is called: a property has no brackets, and a context manager is shown in its `with`."""
    marks = {ast.unparse(each) for each in node.decorator_list}
    node.args.args = [each for each in node.args.args if each.arg != "self"]
    returns = ast.unparse(node.returns) if node.returns else "None"
    if marks & {"property", "cached_property"}:
        return f"{node.name}: {returns}"
    call = f"{node.name}({ast.unparse(node.args)})"
    if "contextmanager" in marks or returns.startswith("AbstractContextManager"):
        return f"with {call}" if returns.endswith("[None]") else f"with {call} as {returns.partition('[')[2][:-1]}"
    return call if returns == "None" else f"{call} -> {returns}"


def _item(signature: str, text: str | None) -> str:
    return f"- `{signature}`: {' '.join(text.split())}" if text else f"- `{signature}`"


def _remark(lines: list[str], node: ast.stmt) -> str:
    return lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]


def _members(kind: type) -> Iterator[tuple[str, str, str | None]]:
    """The name, signature and sentence of each that the class brings itself, and that a scenario has a use for."""
    source = textwrap.dedent(inspect.getsource(kind))
    [tree] = ast.parse(source).body
    assert isinstance(tree, ast.ClassDef)
    inherited = {name for base in _bases(kind) for name in dir(getattr(dmagate, base))}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            if node.name == "__init__" and kind in (dmagate.Call, dmagate.Missing, dmagate.Planted):
                node.name = kind.__name__
            member = node.name, _signature(node), ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign):
            member = ast.unparse(node.target), ast.unparse(node), _remark(source.splitlines(), node)
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            shown = target.id if issubclass(kind, enum.Enum) else ast.unparse(node)
            member = target.id, shown, _remark(source.splitlines(), node)
        else:
            continue
        name, signature, _ = member
        if not (name.startswith(("_", "model_")) or name in PLUMBING | inherited or PRIVATE.search(signature)):
            yield member


def _bases(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__bases__ if base.__name__ in dmagate.__all__]


def _sentence(kind: type) -> str:
    """Python makes a docstring up for a dataclass that has none, so this reads the source."""
    [tree] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    assert isinstance(tree, ast.ClassDef)
    bases = [f"Extends `{base}`." for base in _bases(kind) if base != MERGED.get(kind.__name__)]
    return " ".join(filter(None, [ast.get_docstring(tree), *bases]))


def _in_full(name: str) -> Iterator[str]:
    thing = getattr(dmagate, name)
    yield f"\n### {name}\n"
    if not inspect.isclass(thing):
        yield _function(name, thing)
        return
    yield f"{_sentence(thing)}\n"
    for kind in (thing, getattr(dmagate, MERGED[name])) if name in MERGED else (thing,):
        yield from (_item(signature, text) for _, signature, text in _members(kind))


def _in_brief(name: str, kind: type) -> str:
    if name in MERGED.values():
        return _item(name, _sentence(kind))
    signatures = {member: signature for member, signature, _ in _members(kind)}
    title = signatures.pop(name, name)  # its constructor, if scenarios call that
    members = ", ".join(f"`{member}`" for member in signatures)
    return _item(title, f"{_sentence(kind)} Has {members}." if members else _sentence(kind))


def _function(name: str, function: typing.Any) -> str:
    [node] = ast.parse(inspect.getsource(function)).body
    assert isinstance(node, ast.FunctionDef)
    node.name = name
    return _item(_signature(node), ast.get_docstring(node))


def _constant(name: str, value: object) -> str:
    """Its remark is on its own line or the line before, in the module from which it is exported."""
    if own := re.search(rf"^({name}: \w+)  # (.*)", inspect.getsource(dmagate), re.M):
        return _item(own[1], own[2])
    origin = re.search(rf"^from (\S+) import (?:\([^)]*|.*)\b{name}\b", inspect.getsource(dmagate), re.M)
    assert origin
    line = re.search(rf"^[\w, ]*\b{name}\b[\w, ]* = .*", inspect.getsource(sys.modules[origin[1]]), re.M)
    return _item(f"{name} = {value!r}", line[0].partition("  # ")[2] if line else "")


def page() -> str:
    names = {
        name: getattr(dmagate, name) for name in dmagate.__all__ if not any(name in part for part in MAIN.values())
    }
    for name, module in list(names.items()):
        if isinstance(module, ModuleType):
            del names[name]
            names |= {f"{name}.{inner}": each for inner, each in _contents(module).items()}
    classes = {name: each for name, each in names.items() if inspect.isclass(each)}
    functions = {name: each for name, each in names.items() if inspect.isfunction(each)}
    lines = [HEAD, *(f"- {title}: {', '.join(f'[`{n}`](#{n.lower()})' for n in part)}" for title, part in MAIN.items())]
    for title, part in MAIN.items():
        lines += [f"\n## {title}", *(line for name in part for line in _in_full(name))]
    lines += ["\n## Other functions\n", *(_function(*each) for each in functions.items()), "\n## Constants\n"]
    lines += [_constant(name, each) for name, each in names.items() if name not in {*classes, *functions}]
    lines += ["\n## Other types\n", "`help(dmagate.Link)` prints the signatures of a type's members.\n"]
    lines += [*(_in_brief(*each) for each in classes.items()), ""]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


if __name__ == "__main__":
    print(page(), end="")
