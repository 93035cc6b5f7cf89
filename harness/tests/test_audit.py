"""`dmagate audit` on real guests, and the rules that turn events into findings."""

import json
import re
import struct
from collections import Counter

import planted
import pytest
from helpers import DEBIAN, Dmagate, as_options, debian_kernel, debian_package, patched
from hypothesis import given
from hypothesis import strategies as st

from dmagate import PAGE
from dmagate.builds import linux
from dmagate.devices.reach import walk
from dmagate.guest.symbols import MAX_FUNCTION, Symbols
from dmagate.host import paths

BASELINE = paths.ROOT / "results/audit.json"
RELEASED = paths.ROOT / "harness/tests/released-audit.json"
DEVICES = ("e1000e", "virtio-net", "nvme")
MAX_CAUSES = 15


def audit_of(ran):
    return json.loads((ran.out / "audit.json").read_text())


def having(findings, **fields):
    return [each for each in findings if fields.items() <= each.items()]


def names(findings, pattern, after=""):
    return [
        f for f in findings if re.search(pattern, f["functions"][0]) and re.search(after, " ".join(f["functions"][1:]))
    ]


@pytest.fixture(scope="module")
def hardened(reference, tmp_path_factory):
    return Dmagate(tmp_path_factory.mktemp("audit"))("audit -p hardened --baseline", BASELINE)


def test_it_finds_the_known_exposures_of_debians_kernel_unaided(dmagate, reference):
    ran = dmagate("audit -p deferred --kernel", debian_package(DEBIAN["6.12"])).exits(0)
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


def shipped(dmagate, device, *more):
    return dmagate(f"audit -j1 -p as-shipped -d {device}", *as_options(*debian_kernel("6.12")), *more)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_debians_kernel_passes_against_its_own_baseline_ten_times_in_ten(dmagate, reference, device):
    shipped(dmagate, device, "--out", "first").exits(0)
    for _ in range(10):
        found = audit_of(shipped(dmagate, device, "--baseline", "first/audit.json").exits(0))
        assert 0 < len(found["causes"]) <= MAX_CAUSES


@pytest.mark.slow
def test_double_reads_that_are_planted_in_a_driver_are_new_causes_with_their_lines(dmagate, reference):
    shipped(dmagate, "e1000e", "--out", "first").exits(0)
    ran = shipped(dmagate, "e1000e", "--kernel", planted.e1000e(), "--baseline", "first/audit.json").exits(1)
    new = having(audit_of(ran)["causes"], standing="new")
    assert {each["id"] for each in new} == set(planted.PLANTS)
    for cause in new:
        [function] = cause["functions"]
        assert re.search(rf"{function} \(\S*netdev\.c:\d+", ran.stdout.partition("\n\n")[0])
        assert cause["lines"][function][0] in (ran.out / "report.html").read_text()


@pytest.mark.slow
def test_a_released_audit_serves_as_a_baseline(dmagate, reference):
    found = audit_of(shipped(dmagate, "nvme", "--baseline", RELEASED).exits(0))
    assert having(found["causes"], standing="advisory", memory="coherent")


@pytest.mark.slow
def test_a_generic_device(dmagate, reference):
    assert having(audit_of(shipped(dmagate, "e1000").exits(0))["causes"], id="shared-info")


def test_hardened_has_only_the_findings_that_the_docs_explain(hardened):
    found = audit_of(hardened.exits(0))
    assert [each["outcome"] for each in found["audited"]] == ["done"] * 3
    assert found["findings"] == having(found["findings"], kind="double-read", memory="coherent")
    manual = (paths.ROOT / "docs/audit.md").read_text()
    assert [each for each in found["findings"] if f"`{each['functions'][0]}`" not in manual] == []
    assert not any(each["reach"]["stale"] for each in found["audited"])


def test_a_missing_sealing_hook_is_named_with_its_line(dmagate, reference, tmp_path):
    changes = {
        "net/core/skbuff.c": ("	skb_seal(skb, offset, len);\n	return skb_move_bits", "	return skb_move_bits"),
        "net/core/Makefile": ("obj-y += hotdata.o\n", "obj-y += hotdata.o\nCFLAGS_skbuff.o += -g\n"),
    }
    folder = linux.build(patches=[patched(tmp_path, changes)])
    parts = ["--kernel", folder / "bzImage", "--kernel", folder / "config", "--vmlinux", folder / "vmlinux"]
    ran = dmagate("audit -p hardened -d e1000e --baseline", BASELINE, *parts).exits(1)
    assert re.search(
        r"a new double-read in streaming memory, in .*skb_(copy|move)_bits", ran.stdout.partition("\n\n")[0]
    )
    assert re.search(r"skb_(copy|move)_bits \(\S*net/core/skbuff\.c:\d+\)", ran.stdout)


@pytest.mark.parametrize(
    ("arguments", "sabotage", "reason"),
    [
        ("-p strict", "import dmagate.audit.workload as w; w.exercise = lambda *_: None", "saw no traffic"),
        (
            "-p strict",
            "import dmagate.audit.workload as w; w.exercise = lambda _, look, bound: look()",
            "can reach no page",
        ),
        ("-p strict", "import dmagate.machine.plugins as p; p.arm = lambda *_: None", "the plugin does not know"),
        ("-p strict --append iommu.passthrough=1", "", "not in force"),
        ("-p as-shipped --append intel_iommu=off", "", "reaches all of memory"),
    ],
)
def test_an_audit_that_cannot_have_seen_anything_exits_3(dmagate, reference, arguments, sabotage, reason):
    assert reason in dmagate(f"audit -d nvme {arguments}", sabotage=sabotage).exits(3).stdout


def test_bad_usage(dmagate, tmp_path):
    assert "nothing to audit" in dmagate("audit -p off").exits(2).stderr
    assert "not an audit file" in dmagate("audit --baseline", paths.ROOT / "results/bench.json").exits(2).stderr
    assert "overwrite the baseline" in dmagate("audit --baseline", BASELINE, "--out", BASELINE.parent).exits(2).stderr


@given(st.dictionaries(st.integers(0, 2**27 - 1), st.tuples(st.integers(0, 2**30), st.integers(1, 3)), max_size=6))
def test_walking_tables_gives_back_what_was_mapped(mapped):
    tables = {(): {}}
    for page, (physical, rights) in mapped.items():
        path = (page >> 18, page >> 9 & 511, page & 511)
        for depth in (1, 2):
            tables.setdefault(path[:depth], {})
            tables[path[: depth - 1]][path[depth - 1]] = list(tables).index(path[:depth]) * PAGE | 3
        tables[path[:2]][path[2]] = physical * PAGE | rights

    def read(address):
        return struct.pack("<512Q", *(list(tables.values())[address // PAGE].get(n, 0) for n in range(512)))

    found = [(way.address // PAGE, (way.physical // PAGE, way.read + 2 * way.write)) for way in walk(read, 0, 3)]
    assert Counter(found) == Counter(mapped.items())


@given(st.sets(st.integers(1, 2**64 - 2), min_size=1), st.text())
def test_an_address_belongs_to_the_symbol_before_it(starts, noise):
    lines = [f"{start:016x} t f{start}.isra.0\t[module]\n{start + 1:016x} d data" for start in starts]
    symbols = Symbols("\n".join([*lines, noise, "0000000000000000 T hidden"]))
    for start in starts:
        assert symbols.name(start) == f"f{start}"
        assert symbols.name(symbols.at(start).end - 1) == f"f{start}"
    assert symbols.name(min(starts) - 1) == "(unknown)"


@given(st.lists(st.integers(1, 6).map(lambda step: step * MAX_FUNCTION // 2), min_size=1))
def test_names_that_share_an_address_share_its_end(starts):
    symbols = Symbols("".join(f"{start:016x} t f{number}\n" for number, start in enumerate(starts)))
    ends = {
        start: min(start + MAX_FUNCTION, *(later for later in (*starts, 2**64) if later > start)) for start in starts
    }
    assert {symbol.label: (symbol.start, symbol.end) for symbol in symbols.all} == {
        f"f{number}": (start, ends[start]) for number, start in enumerate(starts)
    }
    assert symbols.at(starts[-1]).label == f"f{len(starts) - 1}"
    assert symbols.at(max(ends.values())) is None
    assert [each.start for each in symbols.labelled(lambda label: label != "f0")] == sorted(starts[1:])
