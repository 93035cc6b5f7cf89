"""What the reports say of a cell, of a baseline and of a choice between protections."""

import html as markup
import json
import re
import struct
from xml.etree import ElementTree

import pytest
from helpers import cell, results_of
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from dmagate.bench import rows
from dmagate.cli.common import claims
from dmagate.gate import benches, criteria
from dmagate.gate.rules import judge
from dmagate.host import paths
from dmagate.reports import changes, ci, costs, files, groups, html, ktap, runs, story, terminal
from dmagate.reports.choices import Choices
from dmagate.reports.evidence import Evidence
from dmagate.results import store
from dmagate.results.model import Claims

RUN = store.load(paths.ROOT / "harness/tests/released/results.json")
BENCH = rows.load(paths.ROOT / "results/bench.json")
CELLS = {each.id: each for each in RUN.cells}


def write(data=b"", mapping="cached", accepted=True, action="write"):
    found = {"action": action, "address": "0x1000", "length": len(data), "data": data.hex()}
    return found | {"mapping": mapping, "accepted": accepted}


def told(verdict, before, after, *actions):
    packet = {"before": bytes(before).hex(), "after": bytes(after).hex()}
    return dict(story.of(cell(verdict, evidence={"packet": packet, "actions": list(actions)})))


def against(new, old):
    return judge(new.model_copy(update={"terms": criteria.of(new, old)}))


def of_run(*ids):
    return results_of(*(CELLS[name] for name in ids), kernel=BENCH.kernel)


def facts(topic):
    return {fact.name: fact.text for fact in topic.facts}


@pytest.fixture
def everywhere(capsys):
    def texts(judgement, bench=None):
        terminal.show_all(judgement, bench)
        terminal.explain([case for case in judgement.cases if case.cell], Choices(judgement.results, bench))
        junit = "\n".join(ElementTree.fromstring(ci.junit(runs.report(judgement, bench))).itertext())
        page = markup.unescape(re.sub("</?a\\b[^>]*>", "", html.page(judgement, bench)))
        return (
            capsys.readouterr().out,
            junit,
            ktap.tap(runs.report(judgement, bench)),
            page,
        )

    return texts


def v4(**fields):
    return IP(**{"src": "10.0.0.2", "dst": "10.0.0.1", "chksum": 1} | fields)


def v6(**fields):
    return IPv6(**{"src": "fd00::2", "dst": "fd00::1"} | fields)


PORT = struct.pack(">H", 7001)


@pytest.mark.parametrize(
    ("before", "after", "data", "said"),
    [
        (
            v4() / UDP(dport=7000, chksum=1),
            v4() / UDP(dport=7001, chksum=1),
            PORT,
            "UDP destination port, 7000 to 7001",
        ),
        (v6() / TCP(seq=5, chksum=1), v6() / TCP(seq=9, chksum=1), b"\0\0\0\x09", "TCP sequence number, 5 to 9"),
        (v4(), v4(dst="10.9.9.9"), b"\x0a\x09\x09\x09", "IPv4 destination address, 10.0.0.1 to 10.9.9.9"),
        (v4(), v4(ttl=7), b"\x07", "IPv4 TTL, 64 to 7"),
        (v4() / UDP(chksum=1), v4() / UDP(chksum=2), b"\0\x08\0\x02payload", "UDP checksum, 0x0001 to 0x0002"),
        (
            v4(options=b"\x01" * 4) / UDP(dport=7000, chksum=1),
            v4(options=b"\x01" * 4) / UDP(dport=7001, chksum=1),
            PORT,
            "UDP destination port, 7000 to 7001",
        ),
    ],
    ids=range(6),
)
def test_a_hit_is_named_by_its_field(before, after, data, said):
    assert told("exposed", before, after, write(data))["hit"] == said


@pytest.mark.parametrize("action", [write(PORT, accepted=False), write(PORT, "other memory"), write(b"else")])
def test_a_change_is_the_devices_only_if_its_write_made_it(action):
    said = told("exposed", v4() / UDP(dport=7000, chksum=1), v4(ttl=63) / UDP(dport=7001, chksum=1), action)
    assert "hit" not in said
    assert said["the kernel's own edits"].startswith("IPv4 TTL, 64 to 63")
    assert said["changed by no recorded write"] == "UDP destination port, 7000 to 7001"


def test_every_released_cell_tells_its_story():
    for each in RUN.cells:
        said, shown = dict(story.of(each)), Evidence.of(each)
        assert "changed by no recorded write" not in said, each.id
        if each.verdict == "blocked":
            assert "tried" in said and not {"hit", "changed, to no effect"} & said.keys(), each.id
            assert ("no harm" in said) == any(action.accepted for action in shown.actions), each.id
            assert "stopped by" in said or "no harm" in said, each.id
            assert any(variant.witnessed for variant in each.variants.values()), each.id
        elif each.verdict == "exposed" and each.scenario.split(".")[1] in ("forward", "neighbour", "rewrite"):
            assert "destination port, 7000 to 7001" in said["hit"], each.id
            assert "TTL" not in said["hit"] and "hop" not in said["hit"], each.id
        elif each.verdict == "exposed" and each.scenario == "leak.pointers":
            assert said["detail"].startswith("0xffff"), each.id


def test_a_blocked_rule_does_not_take_its_aim_control_for_the_fault():
    said = dict(story.of(cell("blocked", name="sweep.window", evidence={"actions": [write(b"own", "live")]})))
    assert "accepted" not in said["no harm"] and "search" in said["tried"]


def test_every_report_gives_the_field_the_remedy_its_cost_and_the_witness(everywhere):
    found = of_run(*(f"firewall.rewrite.{each}" for each in ("off.e1000e.none", "hardened.e1000e.intel")))
    found.cells += [CELLS[f"firewall.rewrite.{name}.e1000e.intel"] for name in ("deferred", "strict")]
    for text in everywhere(judge(found), BENCH):
        assert "UDP destination port, 7000 to 7001" in text
        assert "strict, booted with iommu.passthrough=0 iommu.strict=1; see" in text
        assert "times the instructions per byte of deferred (counted)" in text
        assert "witnessed: hit under off" in text and "is exposed: a socket on the forbidden port" in text
        assert "From deferred to strict" in text and "1 cell: window (firewall.rewrite)" in text
        assert "another kernel" not in text


def test_every_report_gives_traces_the_kernels_report_and_all_the_data(everywhere):
    evidence = {"traces": {"mapped by": ["map_it+0x10 a.c:3"]}, "report": ["BUG: it broke", " deep_frame+0x4"]}
    evidence["actions"] = [write(bytes(60) + b"\xde\xad\xbe\xef")]
    for text in everywhere(judge(results_of(cell("exposed", evidence=evidence)))):
        assert all(part in text for part in ("apped by", "map_it+0x10 a.c:3", "deep_frame+0x4", "deadbeef"))


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.binary(min_size=20, max_size=70).map(bytes.hex),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["before", "after", "data", "length", "variants"]), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(list(Evidence.model_fields)), JSON, max_size=4))
def test_evidence_of_any_shape_leaves_the_failure_readable(evidence):
    judgement = judge(results_of(cell("exposed", evidence=evidence), cell("blocked", "damn", evidence=evidence)))
    assert "# a.b.strict.e1000e.intel fails (weakness: window)" in ktap.tap(runs.report(judgement))
    assert "The gate failed" in html.page(judgement)


@pytest.mark.parametrize(
    "doubtful",
    [
        cell("blocked", in_force=False),
        cell("inconclusive"),
        cell("blocked", variants={"hit": "n/a", "other": "blocked"}),
        cell("blocked", variants={"hit": "blocked", "other": "inconclusive"}),
        cell("blocked", iommu="amd"),
    ],
)
def test_a_protection_that_was_not_shown_to_block_is_no_remedy(doubtful):
    exposed = cell("exposed", "deferred", variants={"hit": "exposed"})
    run = Choices(results_of(cell("blocked", "damn"), exposed, doubtful))
    assert run.remedy(exposed).protection == "damn"
    said = facts(run.step("deferred", "strict"))
    assert said["closes"] == "no cell of this run" and "a.b" in said["not compared"]


def test_the_arguments_are_those_in_the_results():
    own = results_of().claims | {"mine": Claims(weaknesses=["window"], append="mine=1")}
    assert Choices(results_of(claims=own)).selection("mine") == "mine, booted with mine=1"
    assert claims()["strict"].append == results_of().claims["strict"].append
    assert "external port" in Choices(results_of(claims=claims())).selection("untrusted")


def test_should_we_ship_strict():
    [step] = [each for each in Choices(RUN, BENCH).steps() if each.title.startswith("From deferred to strict")]
    said = facts(step)
    assert "window (" in said["closes"] and "subpage" not in said["closes"]
    assert "subpage (" in said["stays open"] and "window" not in said["stays open"]
    assert "(counted)" in said["costs"] and "(modelled)" in said["costs"]

    [step] = Choices(results_of(cell("exposed", "as-shipped"), cell("blocked"))).steps()
    assert step.title.startswith("From as-shipped to strict")
    assert facts(step)["neither claimed nor tested here"] == "subpage, stale, pool, driver"
    assert "dmagate bench" in facts(step)["costs"]
    assert "another kernel" in Choices(results_of(), BENCH).cost("deferred", "strict")


def test_a_bench_without_off_says_what_is_missing_and_gives_the_throughput(capsys):
    two = [
        row for row in BENCH.rows if row.protection in ("deferred", "strict") and row.key[:2] == ("tcp-rx", "e1000e")
    ]
    full = {row.protection: row.value for row in two if row.kind == "modelled"}
    counted = BENCH.model_copy(update={"rows": [row for row in two if row.kind != "modelled"]})
    costs.show(benches.judge(counted, None, 5, {}))
    said = capsys.readouterr().out
    assert "off was not measured" in said and "claims to close: window" in said
    assert f"{full['strict'] / full['deferred']:.2f} times its throughput (modelled)" in said
    assert "QEMU's model of an IOTLB" in said
    assert costs.gaps(BENCH) == []


def test_the_pages_costs_follow_the_bench_in_its_folder(tmp_path):
    files.write_all(judge(of_run("window.read.deferred.nvme.intel", "window.read.strict.nvme.intel")), tmp_path)
    without = (tmp_path / files.PAGE).read_text()
    rows.save(BENCH.model_copy(update={"rows": [row for row in BENCH.rows if row.device == "nvme"]}), tmp_path)
    files.refresh_page(tmp_path)
    gates_part = (tmp_path / files.PAGE).read_text().partition(html.SECTIONS)[0]
    assert "times the instructions" in gates_part and 'href="#costs"' in gates_part
    (tmp_path / rows.FILE).unlink()
    files.refresh_page(tmp_path)
    assert (tmp_path / files.PAGE).read_text() == without
    assert "times the instructions" not in without


def test_a_baseline_gives_a_diff_in_every_report(everywhere):
    def run(release, seed, **verdicts):
        cells = (cell(verdict, name=f"a.{name}") for name, verdict in verdicts.items())
        return results_of(*cells, seed=seed, kernel={"release": release, "sha256": release})

    old = run("6.1", 0, worse="blocked", better="exposed", same="blocked", lost="exposed", gone="blocked")
    new = run("6.2", 1, worse="exposed", better="blocked", same="blocked", lost="n/a", added="blocked")
    [diff] = changes.of(against(new, old))
    assert facts(diff) == {
        "baseline": "Linux 6.1 (image 6.1)",
        "this run": "Linux 6.2 (image 6.2)",
        "worse": "1 cell: a.worse.strict.e1000e.intel (blocked to exposed)",
        "better": "1 cell: a.better.strict.e1000e.intel (exposed to blocked)",
        "the same": "1 cell",
        "no longer judged": "1 cell: a.lost.strict.e1000e.intel (exposed to n/a)",
        "only in this run": "1 cell: a.added.strict.e1000e.intel",
        "only in the baseline": "1 cell: a.gone.strict.e1000e.intel",
        "--seed": "0 in the baseline, 1 now",
    }
    assert all(fact.text in text for text in everywhere(against(new, old)) for fact in diff.facts)


def test_a_diff_sees_variants_and_names_the_parts_that_a_plan_lacks():
    old, new = ({"one": "exposed", "two": verdict} for verdict in ("blocked", "exposed"))
    [diff] = changes.of(against(results_of(cell("exposed", variants=new)), results_of(cell("exposed", variants=old))))
    assert facts(diff)["worse"].endswith("(two: blocked to exposed)")
    nic = [cell("blocked", name=f"a.n{number}") for number in range(4)]
    disk = [each.model_copy(update={"id": each.id.replace("e1000e", "nvme")}) for each in nic]
    [diff] = changes.of(against(results_of(*nic), results_of(*nic, *disk)))
    assert facts(diff)["only in the baseline"].endswith("cells: device nvme")


def test_one_cause_is_told_once_and_every_failure_is_named(capsys):
    def failing(name, mapping, weakness="window", **more):
        return cell("exposed", "hardened", weakness, name, evidence={"actions": [write(b"x", mapping)], **more})

    one = [failing(f"a.n{number}", "cached", command="again") for number in range(12)]
    one[0].evidence["traces"] = {"mapped by": ["map_it"]}
    one.append(failing("sweep.window", "cached", detail="smallest case: 1 byte", command="again"))
    judgement = judge(results_of(*one, failing("b.b", "live"), failing("c.c", "cached", "subpage")))
    assert [len(group.others) for group in groups.of(judgement.cases)] == [12, 0, 0]
    terminal.show_all(judgement)
    said = capsys.readouterr().out
    assert said.startswith("sweep.window.hardened.e1000e.intel fails (weakness: window)\n")
    assert all(f"{each.id} fails (weakness: window)" in said for each in one)
    for text in (said, ci.markdown(runs.report(judgement))):
        assert text.count("repeat: again") == text.count("map_it") == 1 and "detail: smallest case: 1 byte" in text
        assert "12 more cells with what looks like the same cause" in text


def test_report_explains_the_cells_that_are_asked_for(command, tmp_path):
    store.save(of_run("pool.handle.hardened.nvme.intel", "pool.handle.strict.nvme.intel"), tmp_path)
    said = command("report . --cell *.hardened.*").exits(0).stdout
    assert "the pool did not hand out the forged value" in said and "strict.nvme.intel is exposed," not in said
    assert "matches no cell" in command("report . --cell nope").exits(2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_results_name_their_baselines_kernel(tmp_path):
    old = results_of(cell("blocked"), kernel={"release": "6.1", "sha256": "1"})
    store.save(against(results_of(cell("blocked")), old).results, tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["terms"]["baseline"]["kernel"]["release"] == "6.1"
