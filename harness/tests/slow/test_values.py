"""False values on every driver: checks that are taken out, and `hardened`."""

import pytest
from helpers import as_options

from dmagate.machine.tables import DEVICES
from mutants import building, regressions

TAKEN_OUT = regressions.load(halves=[regressions.VALUES])
VIRTIO = [name for name in DEVICES if name.startswith("virtio-")]


@pytest.fixture(scope="module")
def kernel(reference):
    return as_options(*building.build(TAKEN_OUT, "drivers").parts)


@pytest.mark.parametrize("regression", TAKEN_OUT, ids=lambda each: each.name)
def test_a_check_that_is_taken_out_fails_against_its_baseline(command, kernel, regression):
    words = f"run -k driver.values {' '.join(regression.options)}"
    command(f"{words} --out before", *kernel).exits(0)
    ran = command(f"{words} --baseline before/results.json --append mutant={regression.name}", *kernel).exits(1)
    assert "The cause false-value:" in ran.stdout and "read by" in ran.stdout


def test_hardened_blocks_them_on_each_virtio_device(command, kernel):
    ran = command(f"run -k driver.values -p hardened -d {','.join(VIRTIO)}", *kernel).exits(0)
    assert set(ran.verdicts.values()) == {"blocked"}


def test_a_buffer_does_not_inherit_the_end_of_an_earlier_one(command, kernel):
    """USB's replies of many sizes pass through one shadow buffer, some of them as lists."""
    causes = command("run -k driver.values -p hardened -d xhci", *kernel).exits(1).results["causes"]
    assert causes and not [each["title"] for each in causes if "copies up to" in each["title"]]


def test_further_rounds_try_more_and_lose_no_cause(command, kernel):
    plain, more = (
        command(f"run -k driver.values -p strict -d virtio-rng --repeat {n}", *kernel).results for n in (1, 3)
    )
    assert more["cells"][0]["trials"] == 3
    counts = [{each["id"]: each["count"] for each in found["causes"]} for found in (plain, more)]
    assert counts[0].keys() <= counts[1].keys() and sum(counts[0].values()) < sum(counts[1].values())
