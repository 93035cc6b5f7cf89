"""Loads scenarios: the project's own and a user's, in the same way."""

import functools
import io
import multiprocessing
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType, ModuleType

from dmagate.errors import UsageError
from dmagate.host import cache, commands, paths
from dmagate.machine.tables import Weakness
from dmagate.scenarios.definition import Scenario


@functools.cache
def _compiled(source: bytes, path: Path) -> CodeType:
    """A run imports each file again once it knows the size of the guest's pages."""
    return compile(source, path, "exec")


def _load_file(path: Path) -> Scenario:
    if not re.fullmatch(r"[a-z0-9]+([_.-][a-z0-9]+)*", path.stem):
        raise UsageError(f"{path}: name a scenario's file like family_name.py, in lower case")
    name = re.sub(r"[_.]", "-", path.stem).replace("-", ".", 1)
    module = sys.modules[f"dmagate_attack_{path.stem}"] = ModuleType(f"dmagate_attack_{path.stem}")
    module.__file__ = str(path)
    try:
        exec(_compiled(path.read_bytes(), path), vars(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit() too
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        lines += [error.lineno] if isinstance(error, SyntaxError) and error.filename == str(path) else []
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(f"cannot load {where}: {type(error).__name__}: {error}") from error

    found = [value for value in vars(module).values() if isinstance(value, Scenario)]
    if len(found) != 1:
        raise UsageError(f"{path} must define one @scenario, and has {len(found)}")
    summary, _, notes = (module.__doc__ or "").strip().partition("\n\n")
    return replace(found[0], name=name, summary=summary, notes=notes, source_key=cache.key(path), file=path)


def _rehearse(path: Path, limit: float) -> None:
    """Import a file in a child, which it may end or hang with no harm done."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def attempt() -> None:
        commands.die_with_parent()
        with suppress(UsageError), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            _load_file(path)
        writer.send(None)

    child = multiprocessing.get_context("fork").Process(target=attempt)
    child.start()
    writer.close()
    try:
        if not reader.poll(limit):
            raise UsageError(f"cannot load {path}: importing it did not end within {limit:g} s")
        reader.recv()
    except EOFError as error:
        raise UsageError(f"cannot load {path}: importing it ended the process") from error
    finally:
        child.kill()
        child.join()
        reader.close()


def _is_secondary(scenario: Scenario) -> bool:
    """A weakness's own sweep is listed first, since its failure has the smallest case."""
    return scenario.name != f"sweep.{scenario.weakness}"


def load(user_folders: Sequence[Path] = (), limit: float | None = None) -> dict[str, Scenario]:
    """`limit` is the seconds that a user's file may take. A worker needs none, as the command has tried each."""
    scenarios: dict[str, Scenario] = {}
    for folder in (paths.ATTACKS, *user_folders):
        files = sorted(folder.glob("[!_.]*.py"))
        if not files:
            raise UsageError(f"{folder} is not a folder with scenarios in it")
        for file in files:
            if limit and folder is not paths.ATTACKS:
                _rehearse(file, limit)
            loaded = _load_file(file)
            if loaded.name in scenarios:
                raise UsageError(f"{file}: there already is a scenario {loaded.name}")
            scenarios[loaded.name] = loaded
    # Destructive ones come last, where the boot that they cost is least often needed.
    order = sorted(
        scenarios.values(), key=lambda s: (s.destructive, list(Weakness).index(s.weakness), _is_secondary(s), s.name)
    )
    return {each.name: each for each in order}
