"""Further cases of what `make test` tries once: other devices, IOMMUs, signals and forms of a kernel."""

import gzip
import json
import lzma
import re
import shutil
import signal
import struct
import subprocess
from contextlib import contextmanager

import pytest
from expected import assert_as_recorded, lacking, pieces_lacking
from guests import test_given_files, test_rules
from guests.test_audit import DEVICES, MAX_CAUSES, audit_of, having
from guests.test_life_cycle import failing, printed_check
from guests.test_matrix import holds_behind_the_other_iommus, igb_needs_shadow_buffers, surprises
from guests.test_nothing_hidden import FAILING
from guests.test_sabotage import boots_after_crashes, leaves_partial_results_and_no_qemu, panics
from guests.test_user_kernels import debian_612
from helpers import DEBIAN, as_options, debian_kernel, debian_package
from quick import test_define
from quick.test_audit import BASELINE
from quick.test_define import NIC
from quick.test_given_files import write
from stack import booted

from dmagate import Guest, Nic, NicBulk, inspections
from dmagate.cli.common import open_kernel, prepare
from dmagate.guest import kallsyms, lines
from dmagate.guest.symbols import Symbols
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
    spec = prepare(debian_kernel("6.12")).spec("off", "nvme", "none")
    monkeypatch.setattr(cache, "root", lambda: tmp_path)

    @contextmanager
    def boot():
        with booted(spec) as machine:
            yield Guest(machine)

    return boot


def places(symbols):
    return [(s.start, s.label, s.module) for s in symbols.all if not s.module.startswith(kallsyms.GENERATED)]


def test_cached_symbols_are_those_of_a_later_boot_and_survive_damage(guests, tmp_path):
    with guests() as guest:
        first = places(guest.stops.symbols)
    with guests() as guest:
        true = guest.stops._read_symbols()
        assert {"", "nvme"} <= {symbol.module for symbol in true.all}
        assert places(true) != first
        assert places(kallsyms.cached(guest.machine, lambda: pytest.fail("the guest was asked"))) == places(true)

        [file] = tmp_path.glob(f"{kallsyms.KIND}/*/{kallsyms.FILE}")
        file.write_text(file.read_text().replace("1", "2"))
        kallsyms._load.cache_clear()
        assert places(kallsyms.cached(guest.machine, lambda: true)) == places(true)


def test_a_kernel_that_takes_only_signed_modules(dmagate, reference, tmp_path):
    """The boot argument sets the one variable that CONFIG_MODULE_SIG_FORCE does."""
    [package] = debian_kernel("6.12")
    (installed := tmp_path / "installed").mkdir()
    archive.unpack(package, installed)
    [config] = installed.glob("boot/config-*")
    config.write_text(config.read_text() + "CONFIG_MODULE_SIG_FORCE=y\n")
    ran = dmagate("run -p strict -d e1000e --append module.sig_enforce=1", "--kernel", installed).exits(0)
    assert lacking(ran) == {}
    assert_as_recorded(ran)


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
    assert_as_recorded(dmagate("run -d vfio-user -k", "not driver.values").exits(0), device="virtio-net")


QUICK = "run -p as-shipped -d virtio-net -k rights.transmit"


def install(opened, root, lib):
    """Lay a kernel out as packages do, with every kind of compression and no modules.dep."""
    folder = root / lib / "modules" / opened.release / "kernel"
    folder.mkdir(parents=True)
    (root / "boot").mkdir()
    shutil.copy(opened.image, root / "boot" / f"vmlinuz-{opened.release}")
    (folder.parent / "build").symlink_to("/nowhere")
    packers = {
        ".xz": lambda data: lzma.compress(data, preset=0),
        ".gz": gzip.compress,
        ".zst": lambda data: subprocess.check_output(["zstd", "-c"], input=data),
        "": bytes,
    }
    for number, module in enumerate(sorted(opened.modules.glob("*.ko"))):
        suffix = list(packers)[number % len(packers)]
        (folder / f"{module.name}{suffix}").write_bytes(packers[suffix](module.read_bytes()))


def blocks(ran):
    assert {each["verdict"] for each in ran.exits(0).cell["variants"].values()} == {"blocked"}


@pytest.mark.parametrize("form", ["tar", "rpm", "loose"])
def test_the_forms_of_an_installed_kernel(command, reference, tmp_path, form):
    root = tmp_path / "ünusual, 'path' $HOME;\t" / ("long" * 50)
    install(debian_612(), root, "usr/lib" if form == "rpm" else "lib")
    parts = [root.with_name(f"linux.{form}")]
    if form == "tar":
        subprocess.run(["tar", "-cf", parts[0], "."], cwd=root, check=True)
    elif form == "rpm":
        payload = subprocess.check_output("find . | cpio -o -H newc | gzip -1", shell=True, cwd=root)
        lead, empty_header = b"\xed\xab\xee\xdb\x03".ljust(96, b"\0"), b"\x8e\xad\xe8\x01" + struct.pack(">3I", 0, 0, 0)
        parts[0].write_bytes(lead + 2 * empty_header + payload)
    else:
        parts = [*root.glob("boot/*"), root / "lib/modules"]
    ran = command(QUICK, *as_options(*parts), "--out", root.with_name("out"))
    ran.out = root.with_name("out")
    blocks(ran)


def test_a_bare_image(command, reference):
    blocks(command(QUICK, "--kernel", reference.kernel.image))
    assert "driver" in pieces_lacking(command(QUICK, "--kernel", debian_612().image).exits(3))
    command(QUICK, "--shard", "1/2", "--kernel", debian_612().image).exits(3)


def test_a_users_kernel_is_its_own_witness_and_builds_no_other(dmagate, reference, tmp_path):
    """On 6.1 a free block holds no handle, and Debian zeroes new pages."""
    for entry in (reference.qemu.parent, *cache.root().glob("sources/qemu-*/")):
        shutil.copytree(entry, tmp_path / "cache" / entry.relative_to(cache.root()))
    words = "run -p strict -d nvme --kernel", debian_package(DEBIAN["6.1"]), "-k", "pool.handle or stale.read"
    ran = dmagate(*words, env={"DMAGATE_CACHE": tmp_path / "cache"}).exits(0)
    assert not list(tmp_path.glob("cache/*linux*")) + list(tmp_path.glob("cache/*/linux*"))
    assert lacking(ran) == {}
    stale, handle = (ran.cells[f"{name}.strict.nvme.intel"] for name in ("stale.read", "pool.handle"))
    assert stale["variants"]["page-cache"]["verdict"] == "blocked"
    assert stale["evidence"]["witness"]["release"] == ran.results["kernel"]["release"]
    assert handle["variants"]["prp-pool"]["no_target"]


def names(findings, pattern, after=""):
    return [
        f for f in findings if re.search(pattern, f["functions"][0]) and re.search(after, " ".join(f["functions"][1:]))
    ]


def test_it_finds_the_known_exposures_of_debians_kernel_unaided(command, reference):
    ran = command("audit -p deferred --kernel", debian_package(DEBIAN["6.12"])).exits(0)
    found = audit_of(ran)["findings"]
    for nic in ("e1000e", "virtio-net"):
        again = having(found, device=nic, kind="double-read", memory="streaming")
        assert names(again, "udp4?_(lib_)?rcv", after="nft_")
        assert names(again, "skb_release_data")
        assert names(having(found, device=nic, kind="pointer-trusted", memory="streaming"), "skb_")
        assert having(found, device=nic, kind="pointer-exposed")
    assert names(having(found, device="nvme", kind="pointer-trusted", memory="coherent"), "dma_pool_alloc")
    assert names(having(found, device="virtio-net", kind="double-read", memory="coherent"), "detach_buf_split")
    # These poll their rings. By chance, what else they read may lie on a page that is lent or was unmapped late.
    polling = "vring_interrupt|virtqueue_get_buf|virtqueue_poll|e1000_clean_tx_irq"
    assert not names(having(found, memory="coherent"), polling)
    # NVMe polls the phase bit, and then reads the same word for the command's status.
    assert having(names(found, "nvme_irq|nvme_poll_cq"), polled=True)

    causes = audit_of(ran)["causes"]
    ids = {device: {each["id"] for each in having(causes, device=device)} for device in DEVICES}
    assert all(0 < len(each) <= MAX_CAUSES for each in ids.values())
    assert ids["e1000e"] & ids["virtio-net"] >= {"late-unmap", "shared-info", "neighbour"}
    assert ids["nvme"] >= {"late-unmap", "dmapool"}
    assert "skb_release_data" in having(causes, device="e1000e", id="shared-info")[0]["functions"]
    assert all(each["causes"] and ids[each["device"]].issuperset(each["causes"]) for each in found)
    for report in (ran.stdout, *((ran.out / name).read_text() for name in ("audit.md", "audit.tap", "report.html"))):
        assert "the receive buffer stays writable after its unmap" in report

    pages = json.loads((ran.out / "audits/deferred.e1000e/reach.json").read_text())
    assert any(len(page["mappings"]) > 1 for page in pages)
    assert "dma_pool_alloc" in (ran.out / "report.html").read_text()


def test_hardened_has_only_the_findings_that_the_docs_explain(command, reference):
    found = audit_of(command("audit -p hardened --baseline", BASELINE).exits(0))
    assert [each["outcome"] for each in found["audited"]] == ["done"] * 3
    assert found["findings"] == having(found["findings"], kind="double-read", memory="coherent")
    manual = "".join(page.read_text() for page in (paths.ROOT / "docs").glob("*.md"))
    assert [each for each in found["findings"] if f"`{each['functions'][0]}`" not in manual] == []
    assert not any(each["reach"]["stale"] for each in found["audited"])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("strict --append iommu.passthrough=1", "not in force"),
        ("as-shipped --append intel_iommu=off", "reaches all of memory"),
    ],
)
def test_an_audit_without_its_iommu_exits_3(command, reference, arguments, reason):
    assert reason in command(f"audit -d nvme -p {arguments}").exits(3).stdout


def test_the_firewall_works_without_ipv6(command, reference):
    ran = command("run -p deferred -d e1000e -k firewall.forward --append ipv6.disable=1").exits(3)
    assert lacking(ran) == {("firewall.forward", "ipv6"): {name for name in ran.cell["variants"] if "6" in name}}
    assert ran.cell["variants"]["tcp4-jumbo"]["verdict"] == "exposed"


def test_a_spare_device_that_another_driver_takes(command, reference, tmp_path):
    table = '[protection.mine]\nextends = "strict"\nmodules = ["pci-stub"]\nappend = "pci-stub.ids=1b36:0005"'
    (tmp_path / "mine.toml").write_text(table)
    words = "run --define mine.toml -p mine -d nvme -k", "sweep.rights or sweep.subpage"
    ran = command(*words, *as_options(*debian_kernel("6.12"))).exits(3)
    assert lacking(ran) == {(name, "spare-device"): {"switch"} for name in ("sweep.rights", "sweep.subpage")}


def test_the_seed_alone_decides_secrets_and_nonces(command, reference):
    """Secrets of one byte take turns over all the cells of a boot, since copies of the earlier ones remain."""

    def drawn(seed, *others):
        ran = command("run -p off -d virtio-net -k subpage.shinfo -k sweep.boundary --seed", seed, *others).exits(0)
        forged, swept = (ran.cells[f"{name}.off.virtio-net.none"] for name in ("subpage.shinfo", "sweep.boundary"))
        first = json.loads((ran.out / "cells" / forged["id"] / "ledger.json").read_text())["default"]
        return first["packet"]["before"][40:48], swept["evidence"]["actions"][-1]["data"]

    alone, after_others, other_seed = drawn(1), drawn(1, "-k", "sweep.unmapped or firewall.race"), drawn(2)
    assert alone == drawn(1) and alone[0] == after_others[0]
    assert all(ours != theirs for ours, theirs in zip(alone, other_seed, strict=True))


def test_gdb_without_a_terminal_is_not_awaited_for_ever(command, reference):
    ran = command(f"{FAILING} -k window.write --gdb --timeout 4").exits(1)
    assert (ran.stderr.count("No gdb came within 4 s"), len(ran.cells)) == (1, 2)


debians = test_given_files.debians


def test_a_users_module_keeps_its_lines(debians, tmp_path):
    package, opened = debians
    info = f'const char info[] __attribute__((section(".modinfo"))) = "name=e1000\\0vermagic={opened.release} SMP";'
    source = write(tmp_path / "mine.c", f"{info}\nint probe(void)\n{{\n\treturn 1;\n}}\n")
    subprocess.run(["gcc", "-g", "-c", source, "-o", tmp_path / "new.ko"], check=True)
    opened = open_kernel([tmp_path / "new.ko", package], ["e1000"])
    assert lines.lines_of_frames(opened, ["probe+0x9 [e1000]"]) == {"probe+0x9 [e1000]": f"{source}:4"}
    assert lines.lines_of(opened, Symbols(f"{0x1000:016x} t probe\t[e1000]\n"), {0x1008}) == {0x1008: f"{source}:4"}


def test_a_module_has_to_suit_the_cells_that_were_chosen(command, reference, debians, tmp_path):
    package, opened = debians
    parts = as_options(package, shutil.copy(opened.modules / "e1000.ko", tmp_path))
    assert "-d e1000 would load it" in command("run -d e1000,nvme -k nvme", *parts).exits(2).stderr


def test_a_built_in_variant_does_not_borrow_anothers_witness(command, reference, inject):
    """The late write misses its offset in IPv6 packets. The early one is right, but no copy explains the miss."""
    inject(
        Nic,
        "change_late",
        lambda real, nic, buffers, *aim: real(nic, buffers, *((62, b"....") if aim[0] > 50 else aim)),
    )
    inject(cache, "harness_key", lambda _: "wrong aim")  # the witnesses of the sound code do not count
    cell = command("run -p strict -d virtio-net -k firewall.rewrite").exits(3).cell
    assert cell["variants"]["udp6-medium"]["verdict"] == "inconclusive"
    assert cell["variants"]["udp4-medium"]["witness"] == "hit under deferred"
    assert "copies the packet" in cell["variants"]["udp4-small"]["witness"]


def test_a_retry_does_not_throw_a_hit_away(command, reference, inject):
    inject(inspections.Merged, "_packets_received", lambda *_: 0)
    assert (
        command("run -p off -d e1000e -k firewall.payload --repeat 1").cell["variants"]["gro"]["verdict"] == "exposed"
    )


def test_stock_virtios_checks_are_what_blocks_false_ids_and_lengths(command, reference):
    switches = "dma_testing.trust_virtio_id=1 dma_testing.trust_virtio_length=1"
    ran = command("run -p off -d virtio-net --append", switches, "-k", "ring.id or ring.length").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2


def test_it_reaches_damns_addresses_behind_the_other_iommus(command, reference):
    ran = command("run -d vfio-user -p damn --iommu intel-fs,amd,viommu -k rights.transmit").exits(0)
    assert set(ran.verdicts.values()) == {"blocked"}


define = test_define.define


def test_stock_linuxs_gaps_stay_waived_under_a_users_names(command, define, reference):
    text = NIC + '[protection.mine]\nextends = "mid"\n[protection.mid]\nextends = "strict"\n'
    ran = command(f"run {define(text)} -p mine -d my-nic -k reach.jumbo -k sweep.boundary").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2
    assert "e1000_clean_rx_ring" in ran.stdout


def test_a_rule_shows_the_guest_that_died_and_not_the_next(command, reference, inject):
    def die(_, bulk):
        bulk.driver.session.agent.shell("echo '<2>BUG: planted' >/dev/kmsg")
        panics(bulk.driver.session)

    inject(NicBulk, "errors", die)
    ran = command("run -p strict -d virtio-net -k reach.idle").exits(3)
    assert "after the kernel had reported: BUG: planted" in ran.cell["reason"]
    assert "Kernel panic" in "".join(ran.cell["evidence"]["console"])


@pytest.mark.parametrize(
    ("name", "cause", "step"),
    [
        ("nvme-failed-probe-leaks", "left-mapped:nvme_alloc_queue:coherent", ">bind"),
        ("e1000e-failed-allocation-leaks", "left-mapped:e1000e_setup_tx_resources:coherent", "$DEVICE up"),
    ],
)
def test_a_leak_on_an_error_path_is_found_and_again_by_the_printed_command(command, planted, name, cause, step):
    ran = test_rules.run(command, planted.parts, name, "-k", "reach.idle")
    option, _, script = failing(ran)[cause]
    assert option == "--fail-maps" and step in script
    again = command(*printed_check(ran))
    again.out /= "repeat"
    assert cause in failing(again)


def test_virtio_net_big_in_every_cell(dmagate, reference):
    assert_as_recorded(dmagate("run -d virtio-net-big -p deferred,strict,hardened").exits(0))
