"""The monitor, on Debian's unmodified kernel, with a module that misuses the DMA API."""

import shutil
from pathlib import Path

import pytest
from helpers import as_options, debian_kernel

from dmagate import Effect, Owner
from dmagate.host import cache, commands
from guests.test_sabotage import panics

SOURCE = Path(__file__).parents[1] / "borrower"
FREES = {
    f"free_{what}": [f"freed-while-mapped:free_{what}:from-device"]
    for what in ("object", "around", "before_a_page", "from_a_cache", "a_page", "listed_page", "listed_object")
} | {"free_neighbours": []}
FOUND = {
    "rightly": [],
    "other_size": ["wrong-size:other_size"],
    "interrupted": ["wrong-size:interrupt"],
    "other_direction": ["wrong-direction:other_direction"],
    "other_call": ["wrong-call:other_call"],
    "other_entries": ["wrong-size:other_entries"],
    "other_memory": ["wrong-memory:other_memory"],
    "stack": ["maps-stack:stack"],
    "constant": ["maps-image:constant"],
    **FREES,
    "leak_and_free": ["freed-while-mapped:leak_and_free:from-device", "left-mapped:leak_and_free:from-device"],
    "leak_two_sorts": ["left-mapped:leak_two_sorts:from-device", "left-mapped:leak_two_sorts:coherent"],
    "twice": ["wrong-address:twice"],
}


def built_on_debian(source, series="6.12"):
    """A folder with the module of these sources, for one of Debian's kernels."""
    packages = [each for each in debian_kernel(series, headers=True) if each not in debian_kernel(series)]

    def build(folder):
        for package in packages:
            commands.output(["dpkg-deb", "-x", package, folder / "headers"])
        headers = next(folder.glob("headers/usr/src/*-amd64"))
        shutil.copytree(source, folder, dirs_exist_ok=True)
        common = next(headers.parent.glob("*-common"))  # the Makefile of the others names it by its installed path
        make = ["make", "-C", common, f"O={headers}", "CONFIG_DEBUG_INFO_BTF_MODULES="]
        commands.output([*make, f"M={folder}", "modules"])
        shutil.rmtree(folder / "headers")

    return cache.entry("test-modules", cache.key(source, packages[0].name), build)


@pytest.fixture
def borrowing(request):
    """The options for a kernel, and the modules that it needs to have the borrower."""
    series = getattr(request, "param", "6.12")
    return as_options(*debian_kernel(series)), [str(built_on_debian(SOURCE, series) / "borrower.ko")]


@pytest.fixture
def borrow(command, own, tmp_path, borrowing):
    kernel, modules = borrowing
    (tmp_path / "mine.toml").write_text(f'[protection.mine]\nextends = "strict"\nmodules = {modules}\n')

    def run(names, *more, then=lambda guest: None):
        def trial(guest, device, _):
            for name in names:
                guest.agent.write_file("/sys/module/borrower/parameters/call", name)
            then(guest)
            guest.driver.reset()
            with guest.page(Owner.USER).lent() as span:
                device.read(span)
            return Effect(False, control="the calls were made")

        return command("run -p mine -d nvme --define mine.toml", *kernel, *own(trial, trials=1), *more)

    return run


def sees_each_way_to_free_memory(borrow):
    """The allocators' functions and structures differ between versions."""
    found = {each["id"] for each in borrow(FREES).exits(1).results["causes"]}
    assert found == {name for names in FREES.values() for name in names}


def test_each_misuse_is_a_cause_that_names_its_function(borrow, command):
    ran = borrow(FOUND).exits(1)
    causes = {each["id"]: each for each in ran.results["causes"]}
    assert sorted(causes) == sorted(name for names in FOUND.values() for name in names)
    told = command("report dmagate-out --full").exits(1).stdout
    assert all(f"The cause {name} fails" in told for name in causes)
    assert not ran.cell["stray_report"]  # Linux warns of the second unmap
    assert "a loan of 512 bytes" in causes["wrong-size:other_size"]["detail"]
    assert "the unmap gave the length 256" in causes["wrong-size:other_size"]["detail"]
    freed = causes["freed-while-mapped:free_object:from-device"]
    assert "wrote a mark" in freed["proof"] and freed["call"] == "kfree"
    assert all("borrower.c:" in freed["traces"][title][1] for title in ("mapped by", "freed by"))
    twice_lent = causes["freed-while-mapped:free_around:from-device"]
    assert (twice_lent["count"], [title for title in twice_lent["traces"] if "freed" in title]) == (2, ["freed by"])


def test_a_cause_outlasts_a_later_crash(borrow):
    def crashes(guest):
        assert guest.dma_monitor.mark()
        panics(guest)

    ran = borrow(["other_size"], then=crashes).exits(1)
    assert "QEMU exited" in ran.cell["reason"] and "The cause wrong-size:other_size fails" in ran.stdout


def test_a_known_leak_excuses_only_itself(borrow, command, tmp_path):
    shutil.copy(borrow(["leak"]).exits(1).out / "results.json", tmp_path / "known.json")
    command("compare known.json known.json").exits(0)
    ran = borrow(["leak", "free_object"], "--baseline", "known.json", "--seed", "1").exits(1)
    assert "left-mapped:leak:from-device is exposed in the baseline too" in ran.stdout
    assert "The cause freed-while-mapped:free_object:from-device fails" in ran.stdout


def finds_on_a_rare_path(command, planted, mutant, cells, told):
    ran = command(f"run -p strict -d {cells} --append mutant={mutant}", *as_options(*planted.parts))
    assert told in ran.exits(1).stdout


def test_a_plain_run_finds_a_regression_on_a_rare_path(command, planted):
    told = "freed-while-mapped:e1000_alloc_rx_buffers_ps:from-device fails"
    finds_on_a_rare_path(command, planted, "e1000e-second-leak", "e1000e -k reach.jumbo", told)
