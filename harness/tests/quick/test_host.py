"""Hosts as they come."""

import io
import os
import pickle
import pwd
import re
import resource
import runpy
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.builds import elf, initramfs, qemu, tree
from dmagate.cell import plugin
from dmagate.cell.plan import CellKey
from dmagate.cell.work import Setup, Task, Work
from dmagate.cli import common
from dmagate.errors import SetupError
from dmagate.host import cache, cgroup, commands, paths
from dmagate.kernels.kernel import Addition, Kernel
from dmagate.machine.process import Process
from dmagate.machine.tables import DEVICES, PROTECTIONS, Tables

GIB = 1 << 30


def cores_under(folder, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(cgroup, "MEMBERSHIP", folder / "membership")
        patched.setattr(cgroup, "MOUNT", folder)
        patched.setattr(os, "sched_getaffinity", lambda _: range(64))
        return commands.cores()


@given(st.none() | st.integers(1000, 10_000_000), st.none() | st.integers(0, 100 * GIB))
def test_the_default_jobs_fit_a_containers_limits(tmp_path_factory, quota, memory):
    expected = max(1, min(64, (quota or 10**9) // 100_000, 64 if memory is None else memory // GIB))
    folder = tmp_path_factory.getbasetemp()
    second = {"a/cpu.max": f"{quota or 'max'} 100000", "a/b/memory.max": "max" if memory is None else memory}
    assert cores_under(folder / "v2", "0::/a/b", second | {"a/b/cpu.max": "max 100000"}) == expected
    first = {
        "cpu/cpu.cfs_quota_us": quota or -1,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 1 << 62 if memory is None else memory,
    }
    assert cores_under(folder / "v1", "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x\n0::/", first) == expected


def compiled(folder, source, *options):
    subprocess.run(["gcc", "-xc", "-", *options], input=source, text=True, cwd=folder, check=True)


def test_the_loader_lies_where_a_program_asks_for_it_and_a_library_where_the_loader_looks(tmp_path, monkeypatch):
    """As on Arch, where lib and lib64 are links, and the loader looks only in the folder that they lead to."""
    (real := tmp_path / "my usr/lib").mkdir(parents=True)
    (tmp_path / "lib64").symlink_to(real)
    loader = tmp_path / "lib64/ld-linux-x86-64.so.2"
    shutil.copy("/lib64/ld-linux-x86-64.so.2", loader)
    compiled(real, "int two(void) { return 0; }", "-shared", "-olibtwo.so")
    compiled(real, "int two(void); int one(void) { return two(); }", "-shared", "-L.", "-ltwo", "-olibpython3.9.so.1")
    linking = [f"-L{real}", "-l:libpython3.9.so.1", f"-Wl,-rpath-link,{real},--dynamic-linker,{loader}"]
    compiled(tmp_path, "int one(void); int main() { return one(); }", *linking, "-oone")
    with pytest.raises(SetupError, match=r"one needs libpython3\.9\.so\.1, which the host lacks"):
        initramfs.with_libraries(tmp_path / "one")
    monkeypatch.setattr(elf, "TRUSTED", [tmp_path / "lib64", *elf.TRUSTED])
    found = initramfs.with_libraries(tmp_path / "one")
    ours = {Path("/", name) for name, file in found.items() if file.is_relative_to(tmp_path)}
    assert ours == {Path("/bin/one"), loader, real / "libpython3.9.so.1", real / "libtwo.so"}
    assert any(name.endswith("/libc.so.6") for name in found)


@pytest.mark.parametrize("name", ["nft", "bash", "busybox"])
def test_a_programs_libraries_are_those_that_its_loader_takes(name):
    program = Path(commands.tool(name))
    listed = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    found = {file.resolve() for file in initramfs.with_libraries(program).values()}
    assert found == {Path(each).resolve() for each in (program, *re.findall(r"(/\S+) \(0x", listed))}


def test_a_damaged_program_is_named(tmp_path):
    (tmp_path / "cut").write_bytes(Path(commands.tool("bash")).read_bytes()[:100])
    with pytest.raises(SetupError, match=r"cut, or a library that it needs, is a damaged ELF file"):
        initramfs.with_libraries(tmp_path / "cut")


def test_an_old_python_is_named_before_anything_is_installed(tmp_path):
    fakes = {"python3": '[ "$1" = -V ] && echo Python 3.9.2', "apt-get": "echo >>called", "dpkg-query": "echo >>called"}
    for name, script in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    script, environment = paths.ROOT / "harness/tools/install-packages.sh", {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    ran = subprocess.run(["sh", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (ran.returncode, (tmp_path / "called").exists()) == (2, False)
    assert "needs Python 3.11 or later, and python3 is Python 3.9.2" in ran.stderr


def test_a_library_in_a_subfolder_of_an_unpacked_tree_is_found(tmp_path):
    private, root = "usr/lib/x86_64-linux-gnu/private", tmp_path / "a root"
    (root / private).mkdir(parents=True)
    for source, options in (
        ("int one(void) { return 0; }", ["-shared", "-o", f"{private}/libone.so"]),
        ("int one(void); int main() { return one(); }", [f"-L{private}", "-lone", f"-Wl,-rpath,/{private}", "-oone"]),
    ):
        compiled(root, source, *options)
    assert initramfs.with_libraries(root / "one", root)[f"{private}/libone.so"] == root / private / "libone.so"


def test_what_another_host_is_sent_names_no_class_of_pythons_own():
    """They move between its versions, as Path did in 3.13."""
    kernel = Kernel(Path("/a/bzImage"), "6.12", "0", {}, additions=(Addition(Path("m"), *[frozenset()] * 2, True),))
    setup = Setup(Path("qemu"), kernel, Path("root"), tables=Tables((DEVICES["nvme"],), (PROTECTIONS["strict"],)))
    work = Work(setup, [Task(CellKey("a.b", "strict", "nvme", "intel"), None, "")], "key")

    class Elsewhere(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith(("dmagate.", "builtins"))
            return super().find_class(module, name)

    received = Elsewhere(io.BytesIO(plugin.pickled(work))).load()
    assert (received.setup, received.jobs) == (setup, work.jobs)


def test_the_action_keeps_each_build_under_a_key_that_follows_its_inputs(tmp_path):
    action = (paths.ROOT / "action.yml").read_text()
    script = textwrap.dedent(action.partition("run: |\n")[2].partition("    - id:")[0])
    package = ["architectures", "builds", "host", "sources"]
    folders = ["qemu-patches", "malicious-nic", "guest-kernel", *(f"harness/dmagate/{name}" for name in package)]

    def key_after(file):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("new")
        values = {"GITHUB_ACTION_PATH": ".", "GITHUB_OUTPUT": "/dev/stdout", "GITHUB_ENV": os.devnull}
        return subprocess.run(["bash", "-c", script], cwd=tmp_path, env=os.environ | values, capture_output=True).stdout

    keys = [key_after(f"{folder}/file") for folder in folders]
    assert len(set(keys)) == len(folders)
    assert key_after("harness/dmagate/builds/__pycache__/a.pyc") == keys[-1]
    assert re.findall(r"runner.temp }}/dmagate/(\w+)", action) == ["sources", "qemu", "nic"] * 2


@pytest.mark.parametrize("verb", ["run -k window.read", "doctor"])
def test_a_user_with_no_home_is_told_to_name_a_cache(command, monkeypatch, verb):
    for name in ("HOME", "XDG_CACHE_HOME", "DMAGATE_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with cache.building_nothing("qemu"):
        ran = command(verb).exits(3)
    assert re.search(r"no home folder;?\s+(fix: )?set DMAGATE_CACHE", ran.stdout + ran.stderr)
    assert tree.compiler() == "gcc"


@pytest.fixture
def capped(monkeypatch):
    monkeypatch.setattr(cgroup, "memory", lambda: 256 << 20)
    return "capped at 256 MiB by its container or cgroup; raise that to 1024 MiB"


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread"), ImportError("failed to map")])
def test_a_crash_under_a_memory_cap_names_the_cap(command, inject, capped, error):
    def fail(*_, **__):
        raise error

    inject(common, "prepare", fail)
    assert capped in command("run -k window.read").exits(3).stderr


def test_a_qemu_that_is_killed_and_doctor_name_the_memory_cap(command, capped):
    (process := Process("QEMU", ["sh", "-c", "kill -9 $$"], ())).wait()
    assert capped in process.failure()
    process.close()
    assert capped.partition(";")[0] in command("doctor").stdout


def test_results_are_read_in_little_memory(dmagate):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (250 << 20,) * 2)

    dmagate("report --format tap", paths.ROOT / "harness/tests/released/results.json", preexec_fn=cap).exits(0)


@pytest.mark.parametrize(("version", "asked", "strict"), [("12", "", True), ("13", "", False), ("13", "1", True)])
def test_a_warning_fails_qemus_build_only_with_the_known_compiler_or_in_ci(monkeypatch, version, asked, strict):
    monkeypatch.setattr(commands, "system", lambda: ("debian", version))
    monkeypatch.setenv(qemu.WERROR, asked)
    options = runpy.run_path(qemu.__file__)["OPTIONS"]
    assert ("--enable-werror" in options, "--disable-werror" in options) == (strict, not strict)
