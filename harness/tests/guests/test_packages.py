"""Kernel files that are wrong, damaged or hostile."""

import io
import tarfile

import pytest
from quick.test_packages import deb_of

from dmagate.cli import doctor


def test_truncated_files(command, reference, tmp_path):
    kernel = reference.kernel.image.read_bytes()
    (tmp_path / "bzImage").write_bytes(kernel[: len(kernel) // 2])
    assert "truncated" in command("run --kernel bzImage").exits(2).stderr

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.add(reference.kernel.image, "boot/vmlinuz-6")
    package = deb_of(tmp_path, packed.getvalue())
    package.write_bytes(package.read_bytes()[:1_000_000])
    assert "cannot unpack" in command("run --kernel", package).exits(2).stderr


@pytest.mark.parametrize(
    ("option", "code"), [("INTEL_IOMMU", 4), ("NF_TABLES", 3), ("KALLSYMS", 3), ("SERIAL_8250_CONSOLE", 2)]
)
def test_a_missing_option_is_named(command, reference, monkeypatch, tmp_path, option, code):
    config = reference.kernel.image.with_name("config").read_text()
    (tmp_path / ".config").write_text(config.replace(f"CONFIG_{option}=y", ""))
    parts = ["--kernel", reference.kernel.image, "--kernel", ".config"]
    monkeypatch.setattr(doctor, "_guests", lambda *_: ())
    for ran in (command("run -p strict -d e1000e -k firewall.rewrite", *parts).exits(code), command("doctor", *parts)):
        assert f"CONFIG_{option}" in ran.stdout + ran.stderr
