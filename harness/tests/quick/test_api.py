"""What a user's scenario can import and bring along, and how its mistakes are reported."""

import re
import runpy

import pytest

import dmagate as api
from dmagate.host import paths

TOOL = runpy.run_path(str(paths.ROOT / "harness/tools/api_page.py"))
RELEASED = """
    Adversary Api BANNED BOUNCED Call Cases DMA_LAYER Direction Effect FORBIDDEN Flow Guest Inconclusive Lender Lent
    Loan MANY_SIZES Mistimed ModuleLender Need Nic NicBulk NotApplicable Nvme Option Owner PAGE PERMITTED Planted
    RECEIVE_PATH Reader SCRIBBLE Segment Span Sys UserMemory Variant VirtioNic Way Weakness at_many_sizes await_flush
    flows inspections leftovers module_variant owners pools scenario sweep sweeps
"""
SCENARIO = """\
from dmagate import *

@scenario(weakness=Weakness.UNMAPPED, effect="it happened", guards=["a.c"], trials=1, programs=["tool", "true"])
def attack(guest, device, _):
    assert guest.run("tool", "a b; c") == "[a b; c]\\n"
    assert guest.run("true") == ""
    page = guest.private_page()
    canary = page.plant()
    with guest.stopped() as stop:
        physical = stop.physical(page.address)
    with guest.running("tool", "x", until=["__x64_sys_sync", "__do_sys_sync"]):
        return Effect(canary in device.read(Span(physical, 16)))
"""


@pytest.fixture
def write(tmp_path):
    def scenario(text, mode=0o755):
        (tmp_path / "my_own.py").write_text(text)
        (tmp_path / "tool").write_text('#!/bin/sh\necho "[$1]"\nsync\n')
        (tmp_path / "tool").chmod(mode)
        return "run -j1 --attacks . -p off -d nvme -k my.own"

    return scenario


def test_every_name_that_the_released_scenarios_import_is_exported():
    assert set(RELEASED.split()) <= set(api.__all__)
    assert all(hasattr(api, name) for name in api.__all__)


def test_the_plumbing_is_private():
    assert not [name for name in ("Channel", "Console", "Kernel", "Machine", "Spec") if hasattr(api, name)]
    assert not re.findall(r"\b(?:Channel|Console|Machine|Spec|Slot)\b", TOOL["page"]())


def test_the_reference_page_is_up_to_date():
    assert (paths.ROOT / "docs/api.md").read_text() == TOOL["page"](), "run `make docs`"


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ('["a.c"]', '"a.c"', "line 3: TypeError: guards has to be a list of str"),
        ("trials=1", 'needs=["netwrok"]', "line 3: ValueError: 'netwrok' is not a valid Need"),
        ("trials=1", 'variants=["a"]', "line 3: TypeError: variants has to be a list of Variant"),
        ("device, _", "device", "line 3: TypeError: a trial or control takes"),
        ("page.plant()", "page.plant(:", "line 8: SyntaxError"),
        ('"true"]', '"./absent"]', "line 3: the program ./absent is neither"),
    ],
)
def test_a_mistake_in_a_definition_names_its_line(command, write, right, wrong, cause):
    assert f"my_own.py, {cause}" in command(write(SCENARIO.replace(right, wrong))).exits(2).stderr


def test_a_program_has_to_be_executable(command, write):
    assert "tool is not executable" in command(write(SCENARIO, 0o644)).exits(2).stderr
