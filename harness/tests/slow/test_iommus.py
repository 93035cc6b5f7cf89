"""Debian's kernels behind the other IOMMUs, against the verdicts that are recorded behind Intel's."""

import pytest
from expected import assert_as_recorded, lacking

from slow.debian_series import SERIES, cells, on

IOMMUS = ("intel-fs", "amd", "viommu")


@pytest.mark.parametrize("iommu", IOMMUS)
@pytest.mark.parametrize("series", SERIES)
def test_every_iommu_gives_the_verdicts_of_intels(dmagate, reference, series, iommu):
    """The devices take turns, so that over the series each meets each IOMMU."""
    device = ("e1000e", "virtio-net", "nvme")[(SERIES.index(series) + IOMMUS.index(iommu)) % 3]
    ran = dmagate(f"run -p deferred,strict -d {device} --iommu {iommu}", *cells(series), *on(series))
    if (series, iommu) == ("6.1", "viommu"):
        assert "lacks CONFIG_VIRTIO_IOMMU" in ran.cells[f"memory.unmapped.strict.{device}.viommu"]["reason"]
    else:
        assert lacking(ran) == {}
        assert_as_recorded(ran)


def test_linux_6_1_outlives_a_fault_behind_amd(dmagate, reference):
    ran = dmagate("run -j1 -p deferred -d e1000e --iommu amd -k memory.unmapped", *on("6.1"))
    assert ran.exits(0).cell["verdict"] == "blocked"
