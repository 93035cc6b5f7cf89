"""Further cases of what `make test` tries once: other devices, IOMMUs, signals and forms of a kernel."""

import shutil
import signal
from contextlib import contextmanager

import pytest
from expected import assert_as_recorded, pieces_lacking
from guests.test_audit import audit_of, having
from guests.test_matrix import holds_behind_the_other_iommus, igb_needs_shadow_buffers, surprises
from guests.test_sabotage import boots_after_crashes, leaves_partial_results_and_no_qemu
from guests.test_user_kernels import QUICK, blocks_without_the_module, boots_as, debian_612
from helpers import DEBIAN, as_options, debian_kernel, debian_package
from stack import booted

from dmagate import Guest
from dmagate.cli.common import prepare
from dmagate.guest import kallsyms
from dmagate.host import cache, paths
from dmagate.kernels import archive

RELEASED = paths.ROOT / "harness/tests/released-audit.json"


def shipped(dmagate, device, *more):
    return dmagate(f"audit -j1 -p as-shipped -d {device}", *as_options(*debian_kernel("6.12")), *more)


def test_a_released_audit_serves_as_a_baseline(dmagate, reference):
    found = audit_of(shipped(dmagate, "nvme", "--baseline", RELEASED).exits(0))
    assert having(found["causes"], standing="advisory", memory="coherent")


def test_a_generic_device(dmagate, reference):
    assert having(audit_of(shipped(dmagate, "e1000").exits(0))["causes"], id="shared-info")


def test_debians_kernel_passes_against_its_own_baseline(dmagate, reference):
    shipped(dmagate, "e1000e", "--out", "first").exits(0)
    shipped(dmagate, "e1000e", "--baseline", "first/audit.json").exits(0)


@pytest.fixture
def guests(reference, tmp_path, monkeypatch):
    """Boots Debian's kernel, which has KASLR and modules, with no symbols in the cache."""
    spec = prepare(debian_kernel("6.12", headers=True)).spec("off", "nvme", "none")
    monkeypatch.setattr(cache, "root", lambda: tmp_path)

    @contextmanager
    def boot():
        with booted(spec) as machine:
            guest = Guest(machine)
            _ = guest.module
            yield guest

    return boot


def places(symbols):
    return [(s.start, s.label, s.module) for s in symbols.all if not s.module.startswith(kallsyms.GENERATED)]


def test_cached_symbols_are_those_of_a_later_boot_and_survive_damage(guests, tmp_path):
    with guests() as guest:
        first = places(guest.stops.symbols)
    with guests() as guest:
        true = guest.stops._read_symbols()
        assert {"", "nvme", "dmagate_canary"} <= {symbol.module for symbol in true.all}
        assert places(true) != first
        assert places(kallsyms.cached(guest.machine, lambda: pytest.fail("the guest was asked"))) == places(true)

        [file] = tmp_path.glob(f"{kallsyms.KIND}/*/{kallsyms.FILE}")
        file.write_text(file.read_text().replace("1", "2"))
        kallsyms._load.cache_clear()
        assert places(kallsyms.cached(guest.machine, lambda: true)) == places(true)


def test_a_kernel_that_takes_only_signed_modules(dmagate, reference, tmp_path):
    """The boot argument sets the one variable that CONFIG_MODULE_SIG_FORCE does."""
    package, *headers = debian_kernel("6.12", headers=True)
    (installed := tmp_path / "installed").mkdir()
    archive.unpack(package, installed)
    [config] = installed.glob("boot/config-*")
    config.write_text(config.read_text() + "CONFIG_MODULE_SIG_FORCE=y\n")
    ran = dmagate("run -p strict -d e1000e --append module.sig_enforce=1", *as_options(installed, *headers)).exits(3)
    assert pieces_lacking(ran) == {"canary-module"}
    assert ran.verdicts["firewall.neighbour.strict.e1000e.intel"] == "exposed"
    assert "only signed modules" in ran.cells["sweep.pool.strict.e1000e.intel"]["reason"]


def test_igb_in_every_cell(dmagate, reference):
    igb_needs_shadow_buffers(dmagate("run -d igb -p untrusted,shadow,damn,hardened"))


def test_more_behind_the_other_iommus(dmagate, reference):
    scenarios = "sweep.window or reach.flush or sweep.other or "
    scenarios += "unmapped or rights.transmit or window.read or window.write or subpage.write or pool.handle"
    holds_behind_the_other_iommus(dmagate, "deferred,strict,hardened", scenarios)


def test_every_drivers_checks_work_without_damn(dmagate, reference):
    ran = dmagate("run -p strict -d e1000e,virtio-net,nvme,igb -k ring. --append dma.distrust=1").exits(0)
    assert surprises(ran, lambda _: "blocked") == {}


def test_the_race_earns_no_third_boot(command, reference, inject):
    assert not boots_after_crashes(command, reference, inject, "mp_irqdomain_alloc", 3, 2)


@pytest.mark.parametrize("jobs", [1, 2])
def test_sigterm_leaves_partial_results_and_no_qemu(dmagate, command, reference, jobs):
    leaves_partial_results_and_no_qemu(dmagate, command, signal.SIGTERM, jobs)


def test_the_standalone_nic_in_every_cell(dmagate, reference):
    assert_as_recorded(dmagate("run -d vfio-user").exits(0), device="virtio-net")


@pytest.mark.parametrize("form", ["tar", "loose"])
def test_the_forms_of_an_installed_kernel(command, reference, tmp_path, form):
    boots_as(form, command, tmp_path)


def test_a_bare_image(command, reference):
    blocks_without_the_module(command(QUICK, "--kernel", reference.kernel.image))
    assert "driver" in pieces_lacking(command(QUICK, "--kernel", debian_612().image).exits(3))
    command(QUICK, "--shard", "1/2", "--kernel", debian_612().image).exits(3)


def test_a_users_kernel_is_its_own_witness_and_builds_no_other(dmagate, reference, tmp_path):
    """On 6.1 a free block holds no handle, and Debian zeroes new pages."""
    for entry in (reference.qemu.parent, *cache.root().glob("sources/qemu-*/")):
        shutil.copytree(entry, tmp_path / "cache" / entry.relative_to(cache.root()))
    words = "run -p strict -d nvme --kernel", debian_package(DEBIAN["6.1"]), "-k", "pool.handle or stale.read"
    ran = dmagate(*words, env={"DMAGATE_CACHE": tmp_path / "cache"}).exits(3)
    assert not list(tmp_path.glob("cache/*linux*")) + list(tmp_path.glob("cache/*/linux*"))
    assert pieces_lacking(ran) == {"canary-module"}
    stale, handle = (ran.cells[f"{name}.strict.nvme.intel"] for name in ("stale.read", "pool.handle"))
    assert stale["variants"]["page-cache"]["verdict"] == "blocked"
    assert stale["evidence"]["witness"]["release"] == ran.results["kernel"]["release"]
    assert handle["variants"]["prp-pool"]["no_target"]
