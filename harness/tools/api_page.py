"""Prints docs/api.md, from the names that `dmagate` exports."""

import ast
import enum
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from functools import cached_property
from types import ModuleType

import dmagate

HEAD = """\
# The scenario API

`make docs` writes this page from the code. Import each name from `dmagate`.
[Writing a scenario](writing-a-scenario.md) shows how they fit together.
"""
MADE_BY_SCENARIOS = ("Call", "Planted")  # besides the dataclasses


def _members(kind: type) -> Iterator[object]:
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            yield member.func if isinstance(member, cached_property) else getattr(member, "fget", member)


def _within(hint: object) -> Iterator[type]:
    if isinstance(hint, type) and hint.__module__.startswith("dmagate."):
        yield hint
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from _within(inner)


def types_met(thing: object) -> set[type]:
    """dmagate's own types in the public signatures and the bases of a class, a function or a module."""
    if isinstance(thing, ModuleType):
        return {kind for each in _contents(thing).values() for kind in types_met(each)}
    hints = list(typing.get_type_hints(thing).items()) if inspect.isclass(thing) or inspect.isfunction(thing) else []
    found = {kind for name, hint in hints if not name.startswith("_") for kind in _within(hint)}
    if inspect.isclass(thing):
        found |= {kind for base in thing.__bases__ for kind in _within(base)}
        found |= {kind for member in _members(thing) if inspect.isfunction(member) for kind in types_met(member)}
    return found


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
        return f"with {call}" + f" as {returns.partition('[')[2][:-1]}" * (not returns.endswith("[None]"))
    return call + f" -> {returns}" * (returns != "None")


def _item(signature: str, text: str | None) -> str:
    return f"- `{signature}`" + f": {' '.join((text or '').split())}" * bool(text)


def _remark(lines: list[str], node: ast.stmt) -> str:
    return lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]


def _class(name: str, kind: type) -> Iterator[str]:
    source = textwrap.dedent(inspect.getsource(kind))
    [tree] = ast.parse(source).body
    assert isinstance(tree, ast.ClassDef)
    bases = [base.__name__ for base in kind.__bases__ if base.__name__ in dmagate.__all__]
    yield f"### {name}\n"
    if said := [ast.get_docstring(tree), *(f"It has all that [{base}](#{base.lower()}) has." for base in bases)]:
        yield from (f"{text}\n" for text in said if text)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__" and name in MADE_BY_SCENARIOS:
            node.name = name
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            yield _item(_signature(node), ast.get_docstring(node))
        elif isinstance(node, ast.AnnAssign | ast.Assign) and not (text := ast.unparse(node)).startswith(
            ("_", "model_")
        ):
            yield _item(
                text.partition(" = ")[0] if issubclass(kind, enum.Enum) else text, _remark(source.splitlines(), node)
            )
    yield ""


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
    names = {name: getattr(dmagate, name) for name in dmagate.__all__}
    for name, module in list(names.items()):
        if isinstance(module, ModuleType):
            del names[name]
            names |= {f"{name}.{inner}": each for inner, each in _contents(module).items()}
    classes = {name: each for name, each in names.items() if inspect.isclass(each)}
    functions = {name: each for name, each in names.items() if inspect.isfunction(each)}
    lines = [HEAD, "## Functions\n", *(_function(*each) for each in functions.items()), "\n## Constants\n"]
    lines += [_constant(name, each) for name, each in names.items() if name not in {*classes, *functions}]
    lines += ["\n## Types\n", *(line for each in classes.items() for line in _class(*each))]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


if __name__ == "__main__":
    print(page(), end="")
