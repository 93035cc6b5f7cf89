"""These tests start with an empty cache, behind a fence that also holds for the Pythons that they start."""

import os
import runpy
from pathlib import Path

import pytest

FENCE = Path(__file__).with_name("fence")
runpy.run_path(str(FENCE / "sitecustomize.py"))


@pytest.fixture(scope="package", autouse=True)
def fence(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fence")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("DMAGATE_CACHE", str(folder / "cache"))
        patched.setenv("DMAGATE_FENCE", str(folder / "log"))
        patched.setenv("PYTHONPATH", str(FENCE), prepend=os.pathsep)
        yield folder / "log"


@pytest.fixture(autouse=True)
def stays_quick(fence):
    fence.touch()
    yield
    tried = fence.read_text().splitlines()
    fence.unlink()
    assert not tried, f"it tried to {tried[0]}, so it belongs in guests/"


@pytest.fixture
def reference():
    pytest.fail("a test that needs the reference kernel belongs in guests/")
