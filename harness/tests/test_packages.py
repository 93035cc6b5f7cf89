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


def test_a_package_that_unpacks_too_large_is_refused_by_its_header(dmagate, tmp_path):
    info = tarfile.TarInfo("huge")
    info.size = archive.MAX_BYTES + 1
    assert "more than 8 GiB" in dmagate("run --kernel", deb_of(tmp_path, info.tobuf() + bytes(4096))).exits(2).stderr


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
def test_a_file_that_is_no_kernel(dmagate, tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert cause in dmagate("run --kernel file").exits(2).stderr


def test_truncated_files(dmagate, reference, tmp_path):
    kernel = reference.kernel.image.read_bytes()
    (tmp_path / "bzImage").write_bytes(kernel[: len(kernel) // 2])
    assert "truncated" in dmagate("run --kernel bzImage").exits(2).stderr

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.add(reference.kernel.image, "boot/vmlinuz-6")
    package = deb_of(tmp_path, packed.getvalue())
    package.write_bytes(package.read_bytes()[:1_000_000])
    assert "cannot unpack" in dmagate("run --kernel", package).exits(2).stderr


@pytest.mark.parametrize(
    ("option", "code"), [("INTEL_IOMMU", 4), ("NF_TABLES", 4), ("KALLSYMS", 4), ("SERIAL_8250_CONSOLE", 2)]
)
def test_a_missing_option_is_named(dmagate, reference, tmp_path, option, code):
    config = reference.kernel.image.with_name("config").read_text()
    (tmp_path / ".config").write_text(config.replace(f"CONFIG_{option}=y", ""))
    parts = ["--kernel", reference.kernel.image, "--kernel", ".config"]
    # Where KVM opens and runs no guest, trying it takes ten seconds.
    doctor = dmagate("doctor", *parts, sabotage="from dmagate.machine import probe; probe.why_no_kvm = lambda _: ''")
    for ran in (dmagate("run -p strict -k firewall.rewrite", *parts).exits(code), doctor):
        assert f"CONFIG_{option}" in ran.stdout + ran.stderr
