"""`dmagate audit` on real guests."""

import json
import re

import pytest
from helpers import DEBIAN, as_options, debian_package
from quick.test_audit import BASELINE

from dmagate.audit import workload
from dmagate.host import paths
from dmagate.machine import plugins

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


def on_planted(planted):
    return [*as_options(*planted.parts), "--vmlinux", planted.vmlinux]


def test_hardened_has_only_the_findings_that_the_docs_explain(command, reference):
    found = audit_of(command("audit -p hardened --baseline", BASELINE).exits(0))
    assert [each["outcome"] for each in found["audited"]] == ["done"] * 3
    assert found["findings"] == having(found["findings"], kind="double-read", memory="coherent")
    manual = "".join(page.read_text() for page in (paths.ROOT / "docs").glob("*.md"))
    assert [each for each in found["findings"] if f"`{each['functions'][0]}`" not in manual] == []
    assert not any(each["reach"]["stale"] for each in found["audited"])


def test_a_missing_sealing_hook_is_named_with_its_line(command, planted):
    words = "audit -p hardened -d e1000e --append mutant=copy-is-not-sealed --baseline"
    said = command(words, BASELINE, *on_planted(planted)).exits(1).stdout
    assert re.search(r"a new double-read in streaming memory, in .*skb_(copy|move)_bits", said.partition("\n\n")[0])
    assert re.search(r"skb_(copy|move)_bits \(\S*net/core/skbuff\.c:\d+\)", said)


@pytest.mark.parametrize(
    ("module", "name", "fault", "reason"),
    [
        (workload, "exercise", lambda *_, **__: None, "saw no traffic"),
        (workload, "exercise", lambda real, guest, look, bound: look(), "can reach no page"),
        (plugins, "arm", lambda *_: None, "the plugin does not know"),
    ],
    ids=["no-workload", "no-io", "no-plugin"],
)
def test_an_audit_that_cannot_have_seen_anything_exits_3(command, reference, inject, module, name, fault, reason):
    inject(module, name, fault)
    assert reason in command("audit -d nvme -p strict").exits(3).stdout


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("strict --append iommu.passthrough=1", "not in force"),
        ("as-shipped --append intel_iommu=off", "reaches all of memory"),
    ],
)
def test_an_audit_without_its_iommu_exits_3(command, reference, arguments, reason):
    assert reason in command(f"audit -d nvme -p {arguments}").exits(3).stdout
