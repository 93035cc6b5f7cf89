"""What concerns arm64 and needs no guest, and nothing fetched or built. The slow job arm64 boots the kernels."""

import gzip
import json
import os
import struct
import subprocess
from contextlib import suppress
from itertools import pairwise
from random import Random

import pytest
from helpers import cell, results_of
from hypothesis import given
from hypothesis import strategies as st

import dmagate as api
from dmagate import Call, Inconclusive, Span, Sys, sweeps
from dmagate.architectures import ARM64, X86_64, pages
from dmagate.cell import plan
from dmagate.cell.work import Setup
from dmagate.errors import UsageError
from dmagate.host import paths
from dmagate.kernels import image, kernel
from dmagate.machine.console import Console
from dmagate.results import store
from dmagate.rules.cases import ARENA_SIZE, MAX_SEGMENTS
from dmagate.rules.loans import Api, extent, lay_out
from dmagate.scenarios import catalogue
from quick.test_parsers import channel

BANNERS = b"Linux version 6.12.1 (a@b) (gcc (x) 12) # SMP \n\0Linux version 6.12.1 (a@b) (gcc (x) 12) #7 SMP today\n\0"
PAGES_4K, PAGES_16K, PAGES_64K, BIG_ENDIAN = 2, 4, 6, 1


def plain(flags=PAGES_4K):
    return struct.pack("<24xQ24x4s4x", flags, b"ARM\x64") + Random(0).randbytes(5000) + BANNERS


def zboot(payload, machine=0xAA64):
    return struct.pack("<4s4s2I44xI4sH58x", b"MZ", b"zimg", 128, len(payload), 64, b"PE", machine) + payload + b"more"


def zstd(data):
    return subprocess.run(["zstd"], input=data, capture_output=True, check=True).stdout


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
    yield
    assert {entry.name for entry in (tmp_path / "cache").glob("*")} <= {"images", "layouts"}


@pytest.fixture
def opened(tmp_path):
    def open_files(files, *named):
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return kernel.from_parts([tmp_path / name for name in named or files], [])

    return open_files


@pytest.mark.parametrize(
    "pack",
    [bytes, gzip.compress, lambda data: zboot(gzip.compress(data)), lambda data: zboot(zstd(data))],
    ids=["Image", "Image.gz", "zboot-gzip", "zboot-zstd"],
)
@pytest.mark.parametrize(("flags", "size"), [(PAGES_4K, 4096), (PAGES_16K, 16384)])
def test_every_form_of_image_gives_the_same_kernel(opened, pack, flags, size):
    found = opened({"any-name": pack(plain(flags))})
    assert (found.architecture, found.release, found.page_size) == (ARM64, "6.12.1", size)
    assert found.image.read_bytes() == plain(flags)
    assert ARM64.read_image(found.image).version.build == "#7 SMP today"


def test_one_kernel_in_two_forms_is_one(opened):
    assert opened({"boot/Image": plain(), "boot/Image.gz": gzip.compress(plain())}, "boot").architecture == ARM64
    with pytest.raises(UsageError, match="expected one kernel image"):
        opened({"boot/Image": plain(PAGES_16K)}, "boot")


def test_a_build_folder_goes_by_its_config(opened):
    options = "".join(f"CONFIG_{name}=y\n" for name in ("ARM64", *ARM64.vital_options, *kernel.VITAL_OPTIONS))
    files = {"o/Makefile": b"", "o/.config": options.encode(), "o/arch/x86/boot/bzImage": b"left over"}
    with pytest.raises(UsageError, match="has no arch/arm64/boot/Image"):
        opened(files, "o")
    assert opened({"o/arch/arm64/boot/Image": plain()}, "o").architecture == ARM64


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"k": plain(PAGES_64K)}, "not of 4 or 16 KiB"),
        ({"k": plain(PAGES_4K | BIG_ENDIAN)}, "big-endian"),
        ({"k": plain()[:3000]}, "truncated"),
        ({"k": gzip.compress(plain())[:3000]}, "truncated"),
        ({"k": zboot(gzip.compress(plain()))[:3000]}, "truncated"),
        ({"k": zboot(b"something else")}, "compressed in an unknown way"),
        ({"k": zboot(gzip.compress(bytes(100)))}, "holds no arm64 Image"),
        ({"k": zboot(gzip.compress(plain()), machine=0x5064)}, "another architecture"),
        ({"k": plain(), "config": b"CONFIG_X86=y\n"}, "it is for x86-64"),
        ({"k": plain(), "config": b"CONFIG_ARM64=y\n"}, "PL011_CONSOLE.*`dmagate config arm64`"),
    ],
    ids=range(10),
)
def test_what_cannot_be_booted_is_named(opened, files, cause):
    with pytest.raises(UsageError, match=cause):
        opened(files)


@given(st.binary(max_size=16), st.integers(0, 160), st.booleans())
def test_a_damaged_header_is_a_usage_error_or_a_release(tmp_path_factory, noise, at, packed):
    data = bytearray(zboot(gzip.compress(plain())) if packed else plain())
    data[at : at + len(noise)] = noise
    (path := tmp_path_factory.getbasetemp() / "Image").write_bytes(data)
    with suppress(UsageError):
        assert image.release_of(path) == "6.12.1"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench", "`dmagate bench` works only on x86-64"),
        ("audit", "`dmagate audit` works only on x86-64"),
        ("run --iommu intel", "cannot have the IOMMU intel. Choose from smmuv3, viommu."),
        ("shell -p untrusted", "no port can be marked as external"),
        (f"run --baseline {paths.ROOT}/harness/tests/released-results.json", "baseline is of a kernel for x86-64"),
    ],
)
def test_a_command_refuses_before_it_builds(command, tmp_path, words, cause):
    (tmp_path / "Image").write_bytes(plain())
    assert cause in command(f"{words} --kernel Image").exits(2).stderr


def test_the_reference_kernel_has_no_smmu(command):
    assert "x86-64 cannot have the IOMMU smmuv3" in command("run --iommu smmuv3").exits(2).stderr


def test_results_of_two_architectures_are_not_compared(command, tmp_path):
    earlier = results_of(cell("blocked")).model_dump(mode="json")
    del earlier["kernel"]["architecture"]  # as earlier releases wrote it
    (tmp_path / "x86.json").write_text(json.dumps(earlier))
    (tmp_path / "arm.json").write_text(json.dumps(earlier | {"kernel": earlier["kernel"] | {"architecture": "arm64"}}))
    assert store.load(tmp_path / "x86.json").kernel.architecture == X86_64.name
    assert "on arm64" in command("compare arm.json arm.json").exits(0).stdout
    for words in ("compare x86.json arm.json", "compare arm.json x86.json", "report arm.json --baseline x86.json"):
        assert "cannot judge one for" in command(words).exits(2).stderr


def test_untrusted_and_the_hosts_programs_do_not_apply(opened, tmp_path):
    found, scenario = opened({"Image": plain()}), catalogue.load()["subpage.read"]

    def why_not(protection, *programs):
        spec = Setup(tmp_path, found, tmp_path).spec(protection, "nvme", "smmuv3")
        own = type(scenario)(**vars(scenario) | {"programs": programs})
        return plan.why_not(own, spec) or str(plan.obstacle_to(own, own.variants[0], spec) or "")

    (tmp_path / "script").write_text("#!/bin/sh\n")
    (tmp_path / "script").chmod(0o755)
    assert why_not("strict", str(tmp_path / "script")) == ""
    assert why_not("strict", "true").startswith("its program true is not built for arm64;")
    assert "external" in why_not("untrusted")


def test_every_system_call_has_a_number_of_its_own():
    assert len({ARM64.system_call(call, ())[0] for call in Sys}) == len(Sys)
    with pytest.raises(Inconclusive, match="not one of `Sys`"):
        Call(39).encode(ARM64)


def test_the_calls_that_arm64_lacks_are_translated():
    assert ARM64.system_call(Sys.OPEN, ("/a", os.O_RDWR | os.O_DIRECT, 7)) == (56, [-100, "/a", 0o200002, 7])
    assert ARM64.system_call(Sys.POLL, (b"fds", 1, 1500)) == (73, [b"fds", 1, struct.pack("<2q", 1, 500_000_000)])
    assert ARM64.system_call(Sys.POLL, (b"fds", 1, -1)) == (73, [b"fds", 1, 0])


def test_an_oops_is_a_report_and_a_fault_of_the_smmu_is_not():
    reports = ["Unable to handle kernel paging request at virtual address ffff0000dead0000"]
    reports += ["Internal error: Oops - BUG: 00000000f2000800 [#1] SMP", "WARNING: CPU: 0 PID: 1 at x.c:1"]
    console = channel(Console, ARM64)
    console.feed("".join(f"[  1.0] {line}\n" for line in (*reports, "arm-smmu-v3: event 0x10 received:")).encode())
    assert console.reports == reports


@pytest.fixture
def large_pages():
    pages.use(16384)
    yield
    pages.use(pages.SMALLEST)


def test_a_scenario_gets_the_size_of_the_guests_pages(large_pages):
    assert api.PAGE == 16384
    assert Span(20_000, 1).whole_pages() == Span(16384, 16384)


@pytest.mark.parametrize("variant", sweeps(without=[Api.real_io]), ids=lambda variant: variant.name)
def test_loans_of_large_pages_fit_the_arena_and_share_none(large_pages, variant):
    for seed in range(12):
        loans = variant.value.batch(Random(seed), seed)
        assert len(loans) > 1 and extent(loans) <= ARENA_SIZE
        assert sum(len(loan.segments) for loan in loans) <= MAX_SEGMENTS
        placed = zip(loans, lay_out(loans), strict=True)
        whole = [span.whole_pages() for loan, spans in placed for span in spans if not loan.api.allocates]
        assert all(one.address + one.length <= other.address for one, other in pairwise(whole))


def test_no_scenario_names_an_architecture():
    for file in paths.ATTACKS.glob("*.py"):
        assert not [word for word in ("x86", "x64", "arm64", "aarch64", "4096") if word in file.read_text()], file
