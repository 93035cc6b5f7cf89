"""Kernel files that are wrong, damaged or hostile."""

import gzip
import io
import subprocess
import tarfile

import pytest

from dmagate.errors import UsageError
from dmagate.kernels import archive


def tar_of(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, kind, link in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = kind, link, 5 * (kind == tarfile.REGTYPE)
            tar.addfile(info, io.BytesIO(b"owned"))
    return packed.getvalue()


def deb_of(folder, payload):
    (folder / "debian-binary").write_text("2.0\n")
    (folder / "data.tar.gz").write_bytes(gzip.compress(payload))
    subprocess.run(["ar", "rc", "k.deb", "debian-binary", "data.tar.gz"], cwd=folder, check=True)
    return folder / "k.deb"


@pytest.mark.parametrize("way", ["dots", "absolute", "symlink", "hardlink"])
def test_a_package_cannot_write_outside_its_folder(tmp_path, way):
    victim, into, file = tmp_path / "victim", tmp_path / "into", tarfile.REGTYPE
    victim.write_text("safe")
    into.mkdir()
    members = {
        "dots": [("../victim", file, "")],
        "absolute": [(str(victim), file, "")],
        "symlink": [("out", tarfile.SYMTYPE, str(tmp_path)), ("out/victim", file, "")],
        "hardlink": [("same", tarfile.LNKTYPE, "../victim"), ("same", file, "")],
    }
    with pytest.raises(UsageError, match="cannot unpack"):
        archive.unpack(deb_of(tmp_path, tar_of(*members[way])), into)
    assert victim.read_text() == "safe"


def test_a_package_that_unpacks_too_large_is_refused_by_its_header(command, tmp_path):
    info = tarfile.TarInfo("huge")
    info.size = archive.MAX_BYTES + 1
    assert "more than 8 GiB" in command("run --kernel", deb_of(tmp_path, info.tobuf() + bytes(4096))).exits(2).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "found none"),
        (b"just some text\n" * 100, "cannot unpack"),
        (bytes(0x38) + b"ARM\x64" + bytes(1000), "arm64"),
        (b"\x7fELF" + bytes(1000), "bzImage"),
        (tar_of(("readme", tarfile.REGTYPE, "")), "found none"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_kernel(command, tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert cause in command("run --kernel file").exits(2).stderr
