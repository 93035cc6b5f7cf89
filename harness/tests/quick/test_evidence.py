"""From the adversary's accesses to the sentences about them. guests/test_matrix.py walks those of a real run."""

from base64 import b64encode
from types import SimpleNamespace

import pytest
import walk
from helpers import cell, results_of

from dmagate.devices.adversary import Adversary
from dmagate.devices.journal import JOURNAL_LENGTH, Journal
from dmagate.devices.span import Span
from dmagate.gate.rules import judge
from dmagate.reports import html, story, wording
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence

OURS, OLDER = b"canary:111111111", b"canary:222222222"
POINTER = (0xFFFF_8880_0000_1040).to_bytes(8, "little")


class Device(Adversary):
    """One that reaches all of `memory`, in a trial whose canary is OURS."""

    def __init__(self, contents):
        self.memory = bytearray(1 << 20)
        for address, data in contents.items():
            self.memory[address : address + len(data)] = data
        machine = SimpleNamespace(monitor=self, board=SimpleNamespace(drain=list), console=SimpleNamespace(reports=[]))
        super().__init__(machine, "dut")
        self.journal = Journal("trial 2", tracing=True, makers={OLDER: "the controls"})
        self.journal.note_canary(OURS)

    def command(self, name, /, address=0, length=0, addresses=(), **_):
        if name == "observer-routes":
            return [{"format": "vtd", "live": {"physical": addresses[0], "read": True, "write": True}, "overflows": 0}]
        if name == "observer-loans":
            return [{"address": address}]
        return {"ok": True, "data": b64encode(self.memory[address:][:length]).decode()}

    def cell(self, verdict, protection="strict", **more):
        evidence = self.journal.evidence(hit=verdict == "exposed") | {"variant": "one"}
        return cell(verdict, protection, "own", variants={"one": verdict}, evidence=evidence, **more)

    def said(self, verdict):
        return dict(story.of(self.cell(verdict)))


def page(number):
    return Span(4096 * number, 4096)


@pytest.mark.parametrize("place", [0, 20, 39])
def test_the_read_that_got_the_canary_is_kept_among_many_and_shows_it(place):
    device = Device({4096 * place + 3000: OURS, 4096 * 5: OLDER})
    for number in range(40):
        device.read(page(number))
    said = device.said("exposed")
    assert said["access"].startswith(f"a read of 4096 bytes at {4096 * place:#x}")
    assert said["read"] == '"canary:111111111" (bytes 3000 to 3015 of 4096), this trial\'s canary'
    assert device.journal.trail.hit.loans == [{"address": 4096 * place + 3000}]
    assert len(device.journal.actions) == JOURNAL_LENGTH and Evidence.of(device.cell("exposed")).unlisted == 24


def test_the_first_write_is_kept_and_the_page_counts_those_that_are_not():
    device = Device({})
    device.read(page(9))
    device.write(page(0), b"\x03\x00")
    for number in range(40):
        device.write(page(1).at(number, 1), b"x")
    assert device.said("exposed")["wrote"] == "0300"
    assert "26 more, not kept" in html.page(judge(results_of(device.cell("exposed"))))


def test_a_kernel_address_is_shown_with_the_loan_of_its_own_read():
    device = Device({0: b"other bytes", 4096 + 72: POINTER})
    for number in range(3):
        device.read(page(number))
    device.journal.note_search("a kernel address", POINTER)
    assert "= 0xffff888000001040 in little-endian (bytes 72 to 79 of 4096)" in device.said("exposed")["read"]
    assert (device.journal.trail.hit.address, device.journal.trail.hit.loans) == (4096 + 72, [{"address": 4096}])


def test_a_scenario_can_name_the_access_and_set_others_aside():
    device = Device({0: OURS})
    with device.journal.aside("a control"):
        device.read(page(0))
    assert "access" not in device.said("exposed")
    for number in (1, 2):
        device.write(page(number), b"mark")
    with device.journal.aside("tidies up"):
        device.write(page(3), b"tidy")
    device.trace()
    assert "at 0x2000" in device.said("exposed")["access"]


@pytest.mark.parametrize(
    ("contents", "ending"),
    [
        ({}, "It got only zeroes"),
        ({99: OLDER}, '"canary:222222222" (bytes 99 to 114 of 4096), an older canary, from the controls'),
        ({4000: b"\x55"}, '"canary:111111111"'),
    ],
)
def test_a_blocked_read_says_what_it_sought_and_what_it_got(contents, ending):
    (device := Device(contents)).read(page(0))
    said = device.said("blocked")["no harm"]
    assert 'did not get this trial\'s canary, "canary:111111111"' in said and said.endswith(ending)


def test_off_being_blocked_says_nothing_against_the_protection():
    def told(*cells):
        judgement = judge(results_of(cell("blocked", "shadow"), cell("blocked", "off"), *cells))
        return wording.describe(judgement.cases[0], Choices(judgement.results))[-1]

    assert told(cell("exposed", "deferred"), cell("exposed")).startswith("exposed under: deferred, strict; a.b.strict.")
    assert told().endswith("so nothing shows that shadow is needed")


@pytest.mark.parametrize(
    ("mapping", "lender", "first"),
    [("live", "[mine]", 2), ("cached", "[mine]", 0), ("live", "[dmagate_canary]", 0)],
)
def test_the_drivers_file_comes_first_unless_the_evidence_clears_it(mapping, lender, first):
    guards = ["drivers/iommu/", "net/core/", "drivers/net/mine.c"]
    shown = Evidence(actions=[{"mapping": mapping, "accepted": True}], traces={"mapped by": [f"lend+0x1 {lender}"]})
    assert story.files(cell("exposed", guards=guards), shown)[0] == guards[first]


def test_the_walk_finds_evidence_that_contradicts_its_verdict():
    def faults(contents, verdict):
        (device := Device(contents)).read(page(0))
        return walk.faults(results_of(device.cell(verdict), scenarios={"a.b": {"summary": "It reads."}}))

    assert faults({64: OURS}, "exposed") == faults({64: OLDER}, "blocked") == []
    assert "not so: did not read what it sought" in str(faults({64: OURS}, "blocked"))
    assert "not so: the bytes are this trial's canary" in str(faults({64: OLDER}, "exposed"))
