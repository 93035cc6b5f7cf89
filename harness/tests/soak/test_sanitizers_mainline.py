"""The mainline reference kernel under KASAN, lockdep, failing allocations and KCSAN."""

import pytest
from slow.test_sanitizers import *  # noqa: F403

from dmagate.builds.linux import Reference


@pytest.fixture(scope="module")
def which():
    return Reference.MAINLINE
