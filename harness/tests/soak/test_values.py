"""The causes that false values have do not depend on the boot or the seed."""

import pytest
from slow import test_values

from dmagate.machine.tables import DEVICES

kernel = test_values.kernel
OTHERS = [name for name, device in DEVICES.items() if not device.standalone and name != "vmxnet3"]


@pytest.mark.parametrize("device", OTHERS)
def test_a_device_passes_against_its_own_baseline(command, kernel, device):
    words = f"run -k driver.values -p strict -d {device}"
    command(f"{words} --out before", *kernel).exits(0)
    for seed in (1, 2):
        command(f"{words} --baseline before/results.json --seed {seed}", *kernel).exits(0)
