"""Each folder is a tier: quick/ and guests/ make `make test`, each file of slow/ is a job, and soak/ is no test."""

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("expected", "fixtures", "helpers", "stack")

from fixtures import command, dmagate, inject, own  # noqa: E402, F401

from dmagate.cli.common import prepare  # noqa: E402
from dmagate.host import commands  # noqa: E402
from mutants import building, regressions  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_collection_finish():
    commands.collect_garbage_rarely()


@pytest.fixture(scope="session")
def reference():
    """QEMU and the reference kernel. They are built if need be; nothing is skipped for want of them."""
    return prepare(None)


@pytest.fixture(scope="session")
def planted(reference):
    """The one kernel with every regression of harness/mutants. The argument mutant=NAME turns one on."""
    return building.build(regressions.load())
