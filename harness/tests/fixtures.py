"""Ways to run the command, to give it a scenario, and to break it."""

import itertools
import sys
from types import SimpleNamespace

import pytest
from helpers import Dmagate, Ran

from dmagate import Weakness, cli, scenario
from dmagate.cli import outputs
from dmagate.host import cache


@pytest.fixture
def dmagate(tmp_path):
    """In a process of its own, which takes a second to start. For signals, streams, and runs that need every core."""
    return Dmagate(tmp_path)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """In this process. Unless it is given -j, so are its jobs, and they see what the test has patched."""

    def run(words, *more):
        words = [*words.split(), *map(str, more)]
        if words[0] in ("run", "audit", "bench") and not any(word.startswith("-j") for word in words):
            words.insert(1, "-j1")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["dmagate", *words])
        monkeypatch.setattr(outputs, "_held", [])
        capsys.readouterr()
        return Ran(cli._exit_code(), *capsys.readouterr(), tmp_path / "dmagate-out")

    return run


@pytest.fixture
def inject(monkeypatch):
    """`inject(owner, name, fault)` has `fault(real, *arguments)` called in a function's place.

    The test fails if it never is.
    """
    idle = []

    def injected(owner, name, fault):
        real, label = getattr(owner, name), f"{owner.__name__}.{name}"

        def faulty(*arguments, **named):
            if label in idle:
                idle.remove(label)
            return fault(real, *arguments, **named)

        idle.append(label)
        monkeypatch.setattr(owner, name, faulty)

    yield injected
    assert not idle, f"the fault in {', '.join(idle)} never fired"


@pytest.fixture
def own(tmp_path, monkeypatch, request):
    """Makes a function the user's scenario my.own, and returns the options with which `command` runs it."""
    numbers = itertools.count()

    def options(trial, **arguments):
        usual = {"weakness": Weakness.WINDOW, "effect": "it happened", "guards": ["my/file.c"], "trials": 2}
        monkeypatch.setitem(sys.modules, "handed", SimpleNamespace(attack=scenario(**usual | arguments)(trial)))
        (folder := tmp_path / "attacks").mkdir(exist_ok=True)
        key = cache.key(request.path, request.node.name, str(next(numbers)))  # witnesses go by the file's text
        (folder / "my_own.py").write_text(f"from handed import attack  # {key}\n")
        return "-k", "my.own", "--attacks", folder

    return options
