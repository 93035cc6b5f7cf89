"""From the plugin's events to causes, their standing against a baseline, and their reports. No guest is booted."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.audit import causes, drivers, findings, model, sightings
from dmagate.audit.baseline import compare, gone
from dmagate.audit.blame import Setting
from dmagate.audit.model import Audit, Audited
from dmagate.audit.polling import AT_ONCE, Polls
from dmagate.audit.sightings import Code, Flag, MapSite, Seen, Sighting
from dmagate.gate.audits import judge
from dmagate.guest.symbols import Symbols
from dmagate.machine.plugins import Event, Site
from dmagate.machine.tables import PROTECTIONS
from dmagate.reports import ci, files, ktap
from dmagate.reports import findings as terminal
from dmagate.reports.causes import report
from dmagate.results import migration
from quick.test_reports import HOSTILE, tags_of

RX, TX = MapSite("nic_refill", True), MapSite("nic_xmit", False)
LOANS = ((RX, Flag.BESIDE), (TX, Flag.BESIDE))
LATE_DATA, BESIDE_DATA = Flag.LATE | Flag.DATA, Flag.BESIDE | Flag.DATA


def saw(function, flags, *, pc=1, after=None, kind="double-read", memory="streaming", route=RX, **more):
    return Sighting(kind, memory, Code(pc, function), Code(0, after or function), route, flags, **more)


def ring(function, **more):
    return saw(function, Flag.UNBOUNDED | Flag.DATA, memory="coherent", **more)


STOCK = (
    saw("udp_rcv", LATE_DATA, after="nft_do_chain"),
    saw("ip_rcv", LATE_DATA),
    saw("udp_rcv", BESIDE_DATA),
    saw("skb_release_data", Flag.BESIDE | Flag.SHARED_INFO, kind="pointer-trusted"),
    saw("nic_copy", LATE_DATA),
    ring("nic_poll"),
)


def audit_of(*seen, protection="deferred", loans=LOANS, late=True, lines=None):
    driver = {each.function for s in seen for each in (s.code, s.earlier) if each.function.startswith("nic_")}
    setting = Setting(protection, "nic", True, PROTECTIONS[protection].claims, driver)
    whole = Seen(seen, loans, late)
    audit = Audit(
        format=1,
        audited=[
            Audited(protection=protection, device="nic", outcome="done", possible=causes.possible(whole, setting))
        ],
        causes=causes.group(whole, setting, lines or {}),
        findings=findings.group(seen, setting, lines or {}),
    )
    return Audit.model_validate_json(audit.model_dump_json())


def as_released(audit):
    kept = [each.model_dump(exclude={"causes", "polled"}) for each in audit.findings if not each.polled]
    audited = [each.model_dump(exclude={"possible"}) for each in audit.audited]
    return migration.opened(Audit, {"format": 1, "audited": audited, "findings": kept})


def changes(audit, baseline):
    compare(audit, baseline)
    return {each.id: each.standing for each in audit.causes if each.standing != "known"}


def test_causes_are_ranked_by_their_worst_kind_and_then_by_their_findings():
    found = audit_of(*STOCK, saw("dma_pool_free", Flag.UNBOUNDED, kind="pointer-exposed", memory="coherent")).causes
    assert [each.id for each in found[:2]] + [found[-1].id] == ["shared-info", "late-unmap", "dmapool"]
    assert found[0].title == "skb_shared_info shares the buffer's page"
    assert (found[1].title, found[1].findings) == ("the receive buffer stays writable after its unmap", 3)


FLAGS = st.builds(lambda way, rest: Flag(way | rest << 4), st.sampled_from([0, 1, 2, 4, 8]), st.integers(0, 15))
SIGHTINGS = st.builds(
    saw,
    st.sampled_from(["nic_poll", "udp_rcv", "dma_pool_alloc"]),
    FLAGS,
    pc=st.integers(1, 3),
    after=st.sampled_from(["nic_copy", "ip_rcv"]),
    kind=st.sampled_from(sightings.KINDS),
    memory=st.sampled_from(["coherent", "streaming"]),
    route=st.sampled_from([RX, TX]),
    probing=st.booleans(),
)


@given(st.lists(SIGHTINGS, max_size=8), st.sampled_from(["deferred", "strict", "hardened"]))
def test_each_finding_has_a_cause_and_an_audit_passes_against_itself(seen, protection):
    audit = audit_of(*seen, protection=protection)
    assert all(each.causes for each in audit.findings)
    assert {name for each in audit.findings for name in each.causes} == {each.id for each in audit.causes}
    assert [len(audit.findings_of(each)) for each in audit.causes] == [each.findings for each in audit.causes]
    assert changes(audit, audit_of(*seen, protection=protection)) == changes(audit, as_released(audit)) == {}


@pytest.mark.parametrize(
    ("planted", "cause"),
    [
        (ring("nic_clean"), "double-read:coherent:nic_clean"),
        (ring("nic_poll", pc=2), "double-read:coherent:nic_poll"),
        (ring("nic_poll", kind="pointer-trusted"), "pointer-trusted:coherent:nic_poll"),
        (saw("nic_clean", LATE_DATA), "reread:nic_clean"),
        (saw("nic_clean", BESIDE_DATA), "reread:nic_clean"),
        (saw("nic_copy", LATE_DATA, pc=2), "reread:nic_copy"),
        (saw("ip_rcv", LATE_DATA, after="nic_clean"), "reread:nic_clean"),
        (saw("nic_copy", Flag.INSIDE | Flag.DATA), "double-read:streaming:nic_copy"),
        (saw("nic_command", Flag.INSIDE), "double-read:streaming:nic_command"),
        (saw("nic_probe", LATE_DATA, probing=True), "probe-reread"),
        (saw("udp_rcv", Flag.INSIDE | Flag.DATA), "still-mapped:nic_refill"),
        (
            saw("nic_xmit", Flag.INSIDE | Flag.AT_MAP, kind="pointer-exposed", route=TX),
            "pointer-exposed:streaming:nic_xmit",
        ),
        (saw("mutex_lock", Flag.BESIDE, route=MapSite("nic_stats", True)), "shared-page:nic_stats:writable"),
        (saw("skb_clone", Flag.BESIDE | Flag.SHARED_INFO, route=replace(TX, writable=True)), "shared-info"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_regression_is_new_beside_causes_of_its_kind_and_memory(planted, cause):
    assert changes(audit_of(*STOCK, planted), audit_of(*STOCK)) == {cause: "new"}


@pytest.mark.parametrize(
    "by_chance",
    [
        saw("rb_insert_color", Flag.LATE, kind="pointer-trusted"),
        saw("tcp_ack", BESIDE_DATA),
        saw("kobject_put", Flag.BESIDE),
        saw("nic_open", Flag.BESIDE | Flag.AT_MAP, kind="pointer-trusted"),
        saw("nic_xmit", Flag.BESIDE | Flag.SHARED_INFO, kind="pointer-exposed", route=TX),
        saw("nic_refill", Flag.INSIDE | Flag.AT_MAP, kind="pointer-exposed"),
    ],
)
def test_what_the_allocator_decides_is_not_new(by_chance):
    assert changes(audit_of(*STOCK, by_chance), audit_of(*STOCK)) == {}
    assert gone(audit_of(*STOCK), audit_of(*STOCK, by_chance)) == []


def test_a_drivers_reread_is_known_whether_or_not_the_flush_came_first():
    flushed, in_time = saw("nic_probe", Flag.DATA, probing=True), saw("nic_probe", LATE_DATA, probing=True)
    baseline = audit_of(flushed)
    assert baseline.causes == baseline.findings == []
    assert changes(audit_of(in_time), baseline) == {}
    assert changes(audit_of(in_time, replace(flushed, code=Code(2, "nic_probe"))), baseline) == {"probe-reread": "new"}


@pytest.mark.parametrize("protection", ["strict", "as-shipped"])
@pytest.mark.parametrize("function", ["udp_rcv", "nic_copy"])
def test_an_unmap_that_starts_to_defer_is_new_although_no_function_is(protection, function):
    before = audit_of(saw(function, BESIDE_DATA), protection=protection, late=False)
    assert changes(audit_of(saw(function, LATE_DATA), protection=protection), before) == {"late-unmap": "new"}


def test_a_protection_that_claims_a_weakness_is_held_to_each_function():
    sealed = saw("skb_copy_bits", Flag.UNBOUNDED | Flag.DATA)
    baseline = audit_of(sealed, protection="hardened")
    assert baseline.audited[0].possible == {}
    found = audit_of(sealed, replace(sealed, code=Code(2, "tcp_ack")), saw("f", Flag.BESIDE), protection="hardened")
    for each in (baseline, as_released(baseline)):
        assert changes(found, each) == {"still-mapped:nic_refill": "new", "shared-page:nic_refill:writable": "new"}


def test_a_cause_that_has_grown_names_the_new_function_first(capsys):
    old = [saw(f"f{number}", Flag.UNBOUNDED | Flag.DATA, count=9) for number in range(6)]
    found = audit_of(*old, saw("culprit", Flag.UNBOUNDED | Flag.DATA), protection="damn")
    compare(found, baseline := audit_of(*old, protection="damn"))
    terminal.show(judge(found, baseline, {}))
    news = capsys.readouterr().out.partition("\n\n")[0]
    assert "in: culprit, f0" in news
    assert news.count("a new double-read") == news.count("a new double-read in streaming memory, in culprit") == 1


def test_a_fixed_cause_is_gone_and_is_new_if_it_returns():
    fixed = [each for each in STOCK if not each.has(Flag.SHARED_INFO)]
    assert [each.id for each in gone(audit_of(*fixed), audit_of(*STOCK))] == ["shared-info"]
    assert "# Gone: deferred, nic: skb_shared_info" in ktap.tap(report(judge(audit_of(*fixed), audit_of(*STOCK), {})))
    assert changes(audit_of(*STOCK), audit_of(*fixed)) == {"shared-info": "new"}


def test_an_audit_that_failed_excuses_nothing():
    baseline = audit_of(*STOCK)
    baseline.audited[0].outcome = "inconclusive"
    assert list(changes(found := audit_of(*STOCK), baseline).values()) == ["new"] * len(found.causes)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (saw("tcp_ack", LATE_DATA), {}),
        (ring("nic_clean", polled=True), {"double-read:coherent:nic_clean": "advisory"}),
        (ring("nic_clean"), {"double-read:coherent:nic_clean": "new"}),
        (saw("nic_clean", LATE_DATA), {"reread:nic_clean": "new"}),
        (saw("ip_rcv", LATE_DATA, after="nic_clean"), {"reread:nic_clean": "new"}),
        (saw("kobject_put", Flag.BESIDE), {"shared-page:nic_refill:writable": "advisory"}),
    ],
)
def test_a_baseline_without_causes(more, expected):
    assert changes(audit_of(*STOCK, more), as_released(audit_of(*STOCK))) == expected


def test_a_polled_word_is_advisory_only_alone_and_only_against_a_baseline_without_causes():
    polled, baseline = ring("nic_clean", polled=True), audit_of(*STOCK)
    new = {"double-read:coherent:nic_clean": "new"}
    assert changes(audit_of(*STOCK, polled), baseline) == new
    assert changes(audit_of(*STOCK, polled, ring("nic_clean", pc=2)), as_released(baseline)) == new


POLL, HANDLER, DECIDER, CLEARER, READER_BACK, FIRST, REFILL = range(1, 8)
SITES = [
    Site(),
    Site(saw_news=True, saw_data=True, saw_nothing=True),
    Site(saw_news=True, saw_data=True),
    Site(saw_data=True),
    Site(saw_data=True, updates=True),
    Site(saw_nothing=True),
    Site(saw_news=True, saw_data=True),
    Site(),
]
STATUS, LENGTH = 0x10, 0x20
WAITING = Event(0, 2, POLL, POLL, STATUS)


@pytest.mark.parametrize(
    ("event", "excused", "polled"),
    [
        (WAITING, True, True),
        (Event(0, 2, POLL, DECIDER, STATUS), True, True),
        (Event(0, 2, HANDLER, POLL, STATUS), True, True),
        (Event(0, 4, CLEARER, POLL, STATUS), True, True),
        (Event(0, 2, DECIDER, POLL, STATUS), False, True),
        (Event(0, 2, DECIDER, POLL, STATUS + 0x80), False, True),
        (Event(0, 2, READER_BACK, CLEARER, STATUS), False, True),
        (Event(0, 2, READER_BACK, REFILL, STATUS), True, True),
        (Event(0, 2, READER_BACK, REFILL, LENGTH), False, False),
        (Event(0, 2, POLL, HANDLER, STATUS, flags=AT_ONCE), False, True),
        (Event(0, 2, FIRST, FIRST, LENGTH), False, True),
        (Event(0, 2, DECIDER, FIRST, LENGTH), False, False),
        (Event(0, 2, CLEARER, READER_BACK, LENGTH), False, False),
        (Event(0, 8, POLL, POLL, STATUS), False, False),
        (Event(0, 2, POLL, POLL, 0), False, False),
        (Event(2, 8, POLL, 0, STATUS), False, False),
    ],
)
def test_only_waiting_is_excused(event, excused, polled):
    polls = Polls([WAITING, event], SITES)
    assert (polls.excuse(event), polls.concern(event)) == (excused, polled)


def test_a_driver_is_known_by_its_module_or_its_place_in_the_image():
    names = ["vfs_read", drivers.FIRST, "receive_buf", drivers.AFTER_LAST, "udp_rcv", "a\t[nic]", "b\t[nf_tables]"]
    lines = [f"{0xFFFF << 48 | number << 8:016x} t {name}" for number, name in enumerate(names)]
    assert drivers.functions(Symbols("\n".join(lines)), {"nic"}) == {drivers.FIRST, "receive_buf", "a"}
    assert drivers.functions(Symbols("\n".join(lines[4:])), set()) == {"udp_rcv"}


def failed(function="nic_clean", line="drivers/nic.c:7"):
    planted = ring(function, pc=9)
    audit, baseline = audit_of(*STOCK, planted, ring("nic_irq", polled=True), lines={9: line}), audit_of(*STOCK)
    compare(audit, baseline := as_released(baseline))
    return judge(audit, baseline, {})


def test_every_report_starts_with_the_new_cause_and_its_line(tmp_path, capsys):
    model.save((judged := failed()).results, tmp_path)
    files.refresh_page(tmp_path)
    files.write(report(judged), files.AUDIT, tmp_path)
    terminal.show(judged)
    texts = [capsys.readouterr().out, *((tmp_path / name).read_text() for name in (files.PAGE, *files.AUDIT))]
    for text in texts:
        assert text.index("nic_clean (drivers/nic.c:7)") < text.index("stays writable after its unmap")
    for text in texts[:2]:
        assert text.index("fix", text.index("stays writable after its unmap")) < text.index("nft_do_chain")
    suite = ElementTree.fromstring(ci.junit(report(judged)))[0]
    assert [suite.get(name) for name in ("failures", "errors", "skipped")] == ["1", "0", "1"]
    assert "\nnot ok 1 deferred.nic.double-read:coherent:nic_clean\n" in ktap.tap(report(judged))


@pytest.mark.parametrize(
    ("outcomes", "complete", "code"),
    [
        (["done"], True, 0),
        (["done", "n/a"], True, 0),
        (["done"], False, 3),
        (["done", "inconclusive"], True, 3),
        (["n/a"], True, 4),
    ],
)
def test_ci_is_green_only_if_the_exit_code_is(outcomes, complete, code):
    audited = [Audited(protection="strict", device=f"d{n}", outcome=each) for n, each in enumerate(outcomes)]
    judged = judge(Audit(format=1, complete=complete, audited=audited, findings=[]), None, {})
    assert judged.exit == code
    assert ("not ok" in ktap.tap(report(judged))) == ("<error" in ci.junit(report(judged))) == bool(code)


def test_the_terminal_leaves_a_crowd_of_bystanders_to_the_page(capsys):
    crowd = [saw(f"f{number}", LATE_DATA, after="bystander") for number in range(40)]
    terminal.show(judge(audit_of(*crowd, ring("nic_poll", after="nic_refill")), None, {}))
    shown = capsys.readouterr().out
    assert "41 findings; report.html has the 40" in shown
    assert "nic_poll, after nic_refill" in shown
    assert "bystander" not in shown


def test_a_guests_names_stay_text(tmp_path, capsys):
    def page(text):
        model.save(failed(f"nic_{text}", text).results, tmp_path)
        files.refresh_page(tmp_path)
        return (tmp_path / files.PAGE).read_text()

    assert tags_of(page(HOSTILE)) == tags_of(page("0"))
    hostile, harmless = failed(f"nic_{HOSTILE}", HOSTILE), failed()
    assert len(ElementTree.fromstring(ci.junit(report(hostile)))[0]) == len(harmless.results.causes) + 2
    for render in (ktap.tap, ci.markdown):
        assert len(render(report(hostile)).splitlines()) == len(render(report(harmless)).splitlines())
    terminal.show(hostile)
    assert "\x1b" not in capsys.readouterr().out
