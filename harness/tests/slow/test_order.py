"""A cell's verdict does not depend on the cells before it."""

from random import Random

import pytest
from expected import assert_as_recorded, lacking, outcomes
from helpers import as_options, debian_kernel

from dmagate.cell import run
from dmagate.cell.work import Task


@pytest.mark.parametrize("device", ["virtio-scsi", "nvme", "e1000e"])
@pytest.mark.parametrize("protection", ["deferred", "strict"])
def test_the_verdicts_are_the_same_in_any_order_and_alone(command, reference, inject, device, protection):
    """Debian's kernel has virtio-scsi's driver, which leaves memory mapped."""
    kernel = as_options(*debian_kernel("6.12")) if device == "virtio-scsi" else []
    words, moved = (f"run -j1 -p {protection} -d {device}", *kernel), []

    def shuffled(real, *arguments):
        usual = real(*arguments)
        other = Random(29).sample(usual, len(usual))
        moved.append(other != usual)
        return other

    def alone(real, task, worker):
        worker.guests.discard()
        return real(task, worker)

    ran = command(*words)
    assert lacking(ran) == {}
    assert_as_recorded(ran)
    usual = outcomes(ran)
    inject(run, "in_order", shuffled)
    assert outcomes(command(*words)) == usual
    assert any(moved)
    inject(Task, "run", alone)
    assert outcomes(command(*words)) == usual
