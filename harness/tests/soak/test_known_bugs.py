"""The command of each known bug, again on each of Debian's kernels."""

import pytest
from helpers import as_options, debian_kernel
from slow import test_fixes
from slow.test_fixes import SHOWN, shows

DEBIAN = {"6.1": "6.1", "6.12": "6.12", "7.3": "newest"}
run = test_fixes.run


@pytest.mark.parametrize("bug", SHOWN, ids=lambda bug: bug.name)
@pytest.mark.parametrize("series", DEBIAN)
def test_debian_has_the_listed_bugs(run, series, bug):
    seen = shows(bug, run(bug.command, tuple(as_options(*debian_kernel(DEBIAN[series])))))
    assert seen == (series in bug.kernels) or (not seen and any(each.get("by_chance") for each in bug.waivers))
