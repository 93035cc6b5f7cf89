"""Kernels that are built in other ways: with clang, LTO and KASAN, or to take only signed modules."""

import pytest
from helpers import as_options, debian_kernel
from test_kernel_versions import unjudged

from dmagate.builds import linux
from dmagate.builds.tree import build_tree
from dmagate.host import commands
from dmagate.kernels import archive
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

pytestmark = pytest.mark.slow

OPTIONS = ("LTO_CLANG_THIN", "KASAN", "KASAN_OUTLINE")


def built_with_clang(*options):
    """Returns the build folder."""
    with build_tree(origin.find("linux"), CHANGES["linux"], "clang") as building:
        make = [
            "make",
            "-C",
            building.tree,
            f"O={building.objects}",
            "LLVM=1",
            f"-j{commands.cores()}",
            *linux.IDENTITY,
        ]
        config = building.objects / ".config"
        building.run("configuring Linux", [*make, "tinyconfig"])
        fragments = [each.read_text() for each in (config, linux.TESTABLE, linux.CONFIGS / "reference.config")]
        config.write_text("\n".join([*fragments, *(f"CONFIG_{name}=y" for name in options), "CONFIG_FRAME_WARN=0\n"]))
        building.run("merging the config fragments", [*make, "olddefconfig"])
        assert set(options) <= set(linux.options_in(config))
        building.run("building Linux", [*make, "bzImage", "modules"])
        return building.objects


def test_clang_with_lto_and_kasan(dmagate, reference):
    ran = dmagate("run -p strict --kernel", built_with_clang(*OPTIONS)).exits(0)
    assert unjudged(ran) == {}
    assert ran.verdicts["sweep.pool.strict.nvme.intel"] == "exposed"  # this needs the canary module
    assert ran.verdicts["firewall.rewrite.strict.e1000e.intel"] == "blocked"


def test_a_kernel_that_takes_only_signed_modules(dmagate, reference, tmp_path):
    """The boot argument sets the one variable that CONFIG_MODULE_SIG_FORCE does."""
    package, *headers = debian_kernel("6.12", headers=True)
    (installed := tmp_path / "installed").mkdir()
    archive.unpack(package, installed)
    [config] = installed.glob("boot/config-*")
    config.write_text(config.read_text() + "CONFIG_MODULE_SIG_FORCE=y\n")
    ran = dmagate("run -p strict -d e1000e --append module.sig_enforce=1", *as_options(installed, *headers)).exits(0)
    assert unjudged(ran) == {}
    assert ran.verdicts["firewall.neighbour.strict.e1000e.intel"] == "exposed"
    assert "only signed modules" in ran.cells["sweep.pool.strict.e1000e.intel"]["reason"]
