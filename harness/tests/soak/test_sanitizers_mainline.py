"""The mainline reference kernel under KASAN, lockdep, failing allocations and KCSAN."""

import pytest

from dmagate.builds.linux import Reference
from slow.test_sanitizers import *  # noqa: F403


@pytest.fixture(scope="module")
def which():
    return Reference.MAINLINE
