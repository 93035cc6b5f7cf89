"""A driver has to stop its device before it takes memory back, sleeps or shuts down."""

import pytest
from helpers import as_options

from dmagate.rules.life_cycle import SUSPEND
from guests.test_rules import run

PING = "ping -c 1 $PEER"


def ids(ran):
    return {each["id"] for each in ran.results["causes"]}


@pytest.mark.parametrize(
    ("name", "device", "script", "cause"),
    [
        ("virtio-runs-while-suspended", "virtio-net", f"{PING}; {SUSPEND}", "not-stopped:suspend:virtio_net"),
        ("virtio-net-frees-live-rings", "virtio-net", PING, "live-ring:"),
        ("nvme-unmaps-a-discard-early", "nvme", "blkdiscard -l 4096 $DEVICE; true", "used-after-unmap:nvme_prep_rq"),
    ],
)
def test_a_device_that_is_left_running_fails_the_gate(command, planted, name, device, script, cause):
    ran = command(f"check -j1 -d {device} --append mutant={name} -c", script, *as_options(*planted.parts))
    assert any(each.startswith(cause) for each in ids(ran.exits(1))), ran.stdout


def test_a_plain_run_shuts_the_guest_down_and_goes_on(command, planted):
    ran = run(command, planted.parts, "virtio-runs-after-shutdown", "-k", "reach.idle")
    assert "not-stopped:shutdown:virtio_net" in ids(ran)
    assert ran.cell["verdict"] == "blocked"
