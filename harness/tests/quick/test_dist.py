"""What a wheel holds, and what its builds give way to."""

from pathlib import Path

import dist_parts
import pytest

from dmagate.architectures import X86_64
from dmagate.builds import initramfs, linux, prebuilt, qemu, tools
from dmagate.host import cache, commands, paths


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


def test_the_wheel_holds_the_tools_of_check_with_libraries_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "NAMES", ["bash"])
    monkeypatch.setattr(paths, "BUILT", tmp_path)
    dist_parts._archive(tools.files(), initramfs.lay_out, tmp_path / "tools")
    commands.output(["cpio", "--extract", "--file", tools.archive(X86_64)], cwd=tmp_path)
    loader = commands.output(["patchelf", "--print-interpreter", tmp_path / "bin/bash"]).strip()
    needed = initramfs.with_libraries(Path(commands.find("bash"))).values()
    assert {file.name for file in (tmp_path / loader[1:]).parent.iterdir()} == {each.name for each in needed} - {"bash"}
    assert Path(loader).parent == Path(dist_parts.GUEST_LIBRARIES)
