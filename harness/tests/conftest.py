import pytest
from helpers import Dmagate
from hypothesis import settings
from in_process import command as command

from dmagate.cli.common import prepare

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """QEMU and the reference kernel. They are built if need be; nothing is skipped for want of them."""
    return prepare(None)


@pytest.fixture
def dmagate(tmp_path):
    return Dmagate(tmp_path)
