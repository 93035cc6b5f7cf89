"""The command line without a new process, for tests that boot nothing and need no signal or closed stream."""

import sys

import pytest
from helpers import Ran

from dmagate import cli
from dmagate.cli import outputs


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(words, *more):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["dmagate", *words.split(), *map(str, more)])
        monkeypatch.setattr(outputs, "_held", [])
        capsys.readouterr()
        return Ran(cli._exit_code(), *capsys.readouterr(), tmp_path / "dmagate-out")

    return run
