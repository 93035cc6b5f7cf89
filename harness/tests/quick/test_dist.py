"""What a wheel's own builds give way to."""

import pytest

from dmagate.builds import linux, prebuilt, qemu
from dmagate.host import cache, paths


def test_another_source_or_a_patch_goes_before_the_wheels_build(tmp_path, monkeypatch):
    for project in ("linux", "qemu"):
        (tmp_path / "built" / project).mkdir(parents=True)
        monkeypatch.delenv(f"DMAGATE_{project.upper()}_SOURCE", raising=False)
    (tmp_path / "built/qemu" / prebuilt.SOURCE).write_text("a release")
    monkeypatch.setattr(paths, "BUILT", tmp_path / "built")
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
    with cache.building_nothing("sources", "linux", "qemu"):
        assert linux.build() == tmp_path / "built/linux"
        assert prebuilt.source_of(qemu.build()) == "a release"
        with pytest.raises(cache.NotBuilt):
            linux.build(patches=[tmp_path / "any.patch"])
        monkeypatch.setenv("DMAGATE_QEMU_SOURCE", "upstream")
        with pytest.raises(cache.NotBuilt):
            qemu.build()
