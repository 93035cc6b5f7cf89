"""doctor, shell, other hosts and the wheel."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

from dmagate.host import cache, paths

FAILING = "run -p strict -d nvme -k window.read --append iommu.passthrough=1"


def test_doctor_boots_a_guest(command, reference):
    said = command("doctor --qemu", reference.qemu).exits(0).stdout
    assert all(f"ok      {what}" in said for what in ("a guest with", "the canary module", "the spare device"))


def test_a_qemu_without_the_adversary_is_told_what_it_lacks(command, reference, tmp_path):
    (tmp_path / "qemu").write_text(f'#!/bin/sh\n"{reference.qemu}" "$@" | sed s/adversary-read/x/g\\;/x-soft-csum/d\n')
    (tmp_path / "qemu").chmod(0o755)
    complaint = command("run --qemu qemu").exits(2).stderr
    assert "the QMP command adversary-read, virtio-net-pci's property x-soft-csum." in complaint


def test_shell(dmagate, command, reference):
    ran = command("shell -p strict -c", "cat /sys/class/net/dut/device/iommu_group/type; exit 7")
    assert ran.exits(7).stdout == "DMA\n"
    process = dmagate.start("shell -d nvme", stdin=subprocess.PIPE)
    assert "\n42" in dmagate.finish(process, "sleep 2; echo $((6 * 7))").exits(0).stdout


def test_keep_opens_a_shell_in_the_failing_guest(dmagate, reference):
    process = dmagate.start(f"{FAILING} --keep", stdin=subprocess.PIPE)
    assert "iommu.passthrough=1\n" in dmagate.finish(process, "cat /proc/cmdline\n").exits(1).stdout


def test_gdb_holds_the_failing_guest(dmagate, reference):
    process = dmagate.start(f"{FAILING} --gdb")
    path = next(match[1] for line in process.stderr if (match := re.search("target remote (.*)'", line)))
    with socket.socket(socket.AF_UNIX) as gdb:
        gdb.connect(path)
        gdb.sendall(b"$g#67")
        assert re.fullmatch(rb"\+\$[0-9a-f]{62}", gdb.recv(64, socket.MSG_WAITALL))
    dmagate.finish(process).exits(1)


def test_two_hosts_that_share_no_cache(dmagate, reference, tmp_path):
    """A stand-in for ssh gives each host a home and a cache of its own, with nothing in it but QEMU."""
    for name in ("one", "two"):
        for entry in (reference.qemu.parent, *cache.root().glob("sources/qemu-*/")):
            shutil.copytree(entry, tmp_path / name / entry.relative_to(cache.root()))
    sources = " ".join(
        f"{name}='{value}'" for name, value in os.environ.items() if name.endswith(("_SOURCE", "PYTHONPATH"))
    )
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\nwhile [ $# -gt 2 ]; do shift; done\ncd "{tmp_path}/$1"\n'
        f'exec env -i {sources} PATH=/usr/bin:/bin HOME="$PWD" DMAGATE_CACHE="$PWD" sh -c "$2"\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    hosts = [f"--host={name}//python={sys.executable}" for name in ("one", "two")]
    ran = dmagate(
        "run -j0 -p off,strict -d nvme -k window.read", *hosts, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    assert list(ran.exits(0).verdicts.values()) == ["exposed", "blocked"]
    assert all(list((tmp_path / name).glob("received/*/kernel")) for name in ("one", "two"))
    assert len(list(ran.out.glob("cells/*/console.log"))) == 2


def test_the_wheel_runs_outside_the_checkout(reference, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, paths.ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")]
    subprocess.run(install, check=True)
    # The dependencies are ours, but not the .pth file there that leads to the checkout.
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = subprocess.check_output([python, "-c", "from dmagate.host import paths; print(paths.ROOT)"], text=True)
    assert Path(where.strip()).is_relative_to(site)
    command = [tmp_path / "venv/bin/dmagate", "run", "-j1", "-p", "off,strict", "-d", "nvme", "-k", "window.read"]
    assert "The gate passed: 1 exposed, 1 blocked" in subprocess.check_output(command, cwd=tmp_path, text=True)
