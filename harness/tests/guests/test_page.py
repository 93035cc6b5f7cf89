"""report.html, in a real browser."""

import io
import re

import pytest
from browser import chromium, violations
from helpers import cell, results_of
from matplotlib.image import imread
from playwright.sync_api import expect
from quick.test_findings import BENCH, RUN, against, write
from quick.test_reports import HOSTILE, hostile

from dmagate.audit.model import Audit
from dmagate.bench import rows
from dmagate.cli.common import claims
from dmagate.gate.rules import judge
from dmagate.reports import ci, files, html, runs, story
from dmagate.results import store
from dmagate.results.model import Breach, VariantOutcome, Verdict

FORWARD, HELD = (f"firewall.forward.{name}.e1000e.intel" for name in ("deferred", "strict"))
FAILING = "pool.handle.hardened.e1000e.intel"
PROTECTIONS = ("off", "deferred", "strict", "untrusted", "shadow", "damn", "hardened")
SCENARIOS = ("firewall.forward", "pool.handle", "ring.id")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A failed run against a baseline, with a bench and an audit."""
    folder = tmp_path_factory.mktemp("page")
    old = results_of(*(each for each in RUN.cells if each.scenario in SCENARIOS and each.device == "e1000e"))
    new = old.model_copy(deep=True)
    for each in (each for each in new.cells if each.id == FAILING):
        each.verdict, each.variants = Verdict.EXPOSED, {"one": VariantOutcome(verdict="exposed")}
        each.evidence |= {"traces": {"mapped by": ["dma_pool_alloc+0x10 " + "x" * 200]}, "report": ["BUG: it broke"]}
    kept = (row for row in BENCH.rows if row.key[:2] == ("tcp-rx", "e1000e"))
    rows.save(BENCH.model_copy(update={"rows": list(kept)}), folder)
    where = {"protection": "strict", "device": "e1000e", "memory": "streaming", "count": 1}
    found = [
        where | {"kind": "double-read", "functions": ["twice"], "lines": {"twice": ["net/a.c:7"]}},
        where | {"kind": "double-read", "functions": ["other", "earlier"]},
        where | {"kind": "pointer-exposed", "functions": ["twice"]},
    ]
    cause = where | {"id": "late-unmap", "title": "it stays writable", "fix": "Unmap it.", "findings": 3}
    cause |= {"kinds": ["double-read"], "functions": ["twice", "other"], "standing": "new", "why": "it was not there"}
    audited = [{"protection": "strict", "device": "e1000e", "outcome": "done"}]
    store.save_as(Audit(format=1, audited=audited, causes=[cause], findings=found), folder / "audit.json")
    files.write_all(against(new, old), folder)
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A passing run whose two matrices are higher than the window. Each cell mentions the words of the others."""
    cells = [
        cell("blocked" if place > 1 + row % 3 else "exposed", protection, "own", f"{family}.n{row}").model_copy(
            update={"id": f"{family}.n{row}.{protection}.{device}.intel", "device": device}
            | {"evidence": {"command": "again", "console": ["hardened is not exposed", "port 7001" * (row == 7)] * 30}}
        )
        for device in ("e1000e", "nvme")
        for family in ("firewall", "sweep")
        for row in range(20)
        for place, protection in enumerate(PROTECTIONS)
    ]
    about = {"firewall.n0": {"summary": "Rewrite a packet's port.", "effect": "it arrived"}}
    files.write_all(
        judge(results_of(*cells, scenarios=about, claims=claims())), folder := tmp_path_factory.mktemp("large")
    )
    return folder / files.PAGE


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser, folder):
    """Open a page. It may load nothing else, and neither its script nor its policy may complain."""
    complaints, contexts = [], []

    def opened(anchor="", file=folder / files.PAGE, width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(file.as_uri()) or complaints.append(sent.url))
        page.goto(file.as_uri() + f"#{anchor}" * bool(anchor))
        return page

    yield opened
    for context in contexts:
        context.close()
    assert complaints == []


def link(page, cell_id):
    return page.locator(f'.matrix a[href="#{cell_id}"]')


def panel(page):
    return page.get_by_role("dialog")


@pytest.fixture
def show(visit, tmp_path):
    def opened(judgement, anchor=""):
        files.write_all(judgement, tmp_path)
        return visit(anchor, tmp_path / files.PAGE)

    return opened


def can_be_seen(element):
    """It is in the window, and nothing lies over any of its corners."""
    return element.evaluate(
        """each => {
            const {left, right, top, bottom} = each.getBoundingClientRect();
            const seen = (x, y) => each.contains(document.elementFromPoint(x, y));
            return [left + 3, right - 3].every(x => [top + 3, bottom - 3].every(y => seen(x, y)));
        }"""
    )


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


@pytest.mark.parametrize(("scheme", "width", "cell_id"), [("light", 1280, FAILING), ("dark", 400, FORWARD)])
def test_the_accessibility_checker_finds_nothing(visit, scheme, width, cell_id):
    page = visit(width=width, color_scheme=scheme)
    assert violations(page) == {}
    link(page, cell_id).click()
    assert violations(page) == {}
    page.keyboard.press("Escape")
    page.evaluate("document.querySelector('img').removeAttribute('alt')")
    page.evaluate("document.querySelectorAll('main > :not(:has(img))').forEach(each => each.remove())")
    assert "image-alt" in violations(page)  # so the checker does look


def test_the_keyboard_alone_opens_a_cell_and_comes_back_to_it(visit):
    page = visit()
    while not page.evaluate("document.activeElement.matches('.matrix a')"):
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement !== document.body")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    for closing in ("Escape", "Enter"):  # the focus starts on Close
        page.keyboard.press("Enter")
        expect(panel(page)).to_have_id(HELD)
        page.keyboard.press(closing)
        expect(panel(page)).to_have_count(0)
        expect(link(page, HELD)).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(link(page, "pool.handle.strict.e1000e.intel")).to_be_focused()


def test_a_blocked_cell_links_to_its_witness_and_marks_nothing(visit):
    page = visit(HELD)
    expect(panel(page)).to_contain_text("the IOMMU, which refused the write")
    expect(panel(page).locator("mark")).to_have_count(0)
    panel(page).get_by_role("link", name=FORWARD).click()
    expect(panel(page).locator("tr:has(mark) th")).to_have_text(["UDP source port", "UDP destination port"])
    expect(panel(page).get_by_role("row", name="IPv4 TTL")).to_contain_text("the kernel")
    page.go_back()
    expect(panel(page)).to_have_id(HELD)
    page.keyboard.press("Escape")
    expect(link(page, HELD)).to_be_focused()


def test_every_link_leads_somewhere(visit):
    page = visit(FORWARD)
    assert page.evaluate("[...document.links].filter(a => !document.getElementById(a.hash.slice(1))).length") == 0
    panel(page).get_by_role("link", name="What these words mean").click()
    expect(page.locator("#legend")).to_be_in_viewport()
    sections = ["Findings", "Baseline", "Matrix", "Protections", "Costs", "Audit", "Legend"]
    expect(page.locator("nav a")).to_have_text(sections)


def test_filters_and_the_search(visit):
    page = visit()
    shown = page.locator(".matrix a:visible")
    every = shown.count()
    page.get_by_label("Gate").select_option("fails")
    expect(shown).to_have_attribute("href", f"#{FAILING}")
    page.get_by_role("button", name="Show all").click()
    expect(shown).to_have_count(every)
    page.get_by_role("search", name="Cells").get_by_label("Search").fill("PORT 7001 forward.deferred")
    expect(shown).to_have_attribute("href", f"#{FORWARD}")
    page.locator("select[name=verdict]").select_option("blocked")
    expect(page.locator("#filters output")).to_have_text(f"0 of {every} cells")


def test_a_word_that_names_cells_is_not_sought_in_their_evidence(visit, large):
    page = visit(file=large)
    for words, number in {
        "hardened exposed": 0,
        "Hardened blocked nvme": 40,
        "strict exposed": 52,
        "inconclusive": 0,
        "firewall.*.strict.*": 40,
        "firewall.n?.strict nvme": 10,
        "n*": 0,
        "*(": 0,
        "n19.damn": 4,
        "sweep.n1": 14,
        "7001 damn": 4,
        "rewrite": 14,
    }.items():
        page.locator("#filters input").fill(words)
        assert (words, page.locator(".matrix a:not([hidden])").count()) == (words, number)


def test_the_page_says_what_a_scenario_does(visit, large):
    page = visit("firewall.n0.strict.nvme.intel", large)
    expect(panel(page)).to_contain_text("Rewrite a packet's port. It is a hit if it arrived.")
    page.keyboard.press("Escape")
    expect(page.locator(".matrix tbody th").first).to_have_attribute("title", "Rewrite a packet's port.")


@pytest.mark.parametrize("width", [1280, 400])
def test_an_open_cell_holds_the_page_still_and_gives_the_focus_back_in_sight(visit, large, width):
    page = visit(name := "sweep.n19.hardened.nvme.intel", large, width)
    before = page.evaluate("scrollY")
    for x in (10, width - 50, width - 50):
        page.mouse.move(x, 400)
        page.mouse.wheel(0, 5000)
    page.wait_for_function("() => document.querySelector('dialog[open]').scrollTop > 200")
    settle(page)
    assert page.evaluate("scrollY") == before
    assert can_be_seen(panel(page).get_by_role("link", name="Close"))
    page.keyboard.press("Escape")
    settle(page)
    expect(link(page, name)).to_be_focused()
    assert can_be_seen(link(page, name))


@pytest.mark.parametrize("width", [1280, 400])
def test_the_arrow_keys_keep_the_cell_and_its_headings_in_sight(visit, large, width):
    page = visit(file=large, width=width)
    page.set_viewport_size({"width": width, "height": 250})
    link(page, "firewall.n0.off.e1000e.intel").focus()
    heading = page.locator(".matrix thead th")
    for key, times, column in (("Right", 6, 7), ("Down", 13, 7), ("Left", 6, 1), ("Up", 12, 1)):
        for number in range(times):
            page.keyboard.press(f"Arrow{key}")
            if times < 10 or number == times - 1:
                settle(page)
                assert can_be_seen(page.locator(":focus")), (key, number)
        assert can_be_seen(heading.nth(column)), key
    expect(link(page, "firewall.n1.off.e1000e.intel")).to_be_focused()


def test_a_matrix_is_one_tab_stop_also_when_it_is_filtered(visit, large):
    def stops():
        page.get_by_role("button", name="Show all").focus()
        while page.keyboard.press("Tab") or page.evaluate("!!document.activeElement.closest('.matrices')"):
            yield page.evaluate("document.activeElement.hash")

    page = visit(file=large, width=400)
    assert list(stops()) == [f"#firewall.n0.off.{device}.intel" for device in ("e1000e", "nvme")]
    page.get_by_role("search", name="Cells").get_by_label("Search").fill("nvme sweep.n3 blocked")
    assert list(stops()) == ["#sweep.n3.strict.nvme.intel"]


def test_copied_does_not_outlive_its_copy(visit, large):
    page = visit(name := "sweep.n0.off.nvme.intel", large, permissions=["clipboard-write"])
    page.clock.install()
    for later in (lambda: page.clock.run_for(5000), lambda: page.keyboard.press("Escape") or link(page, name).click()):
        panel(page).get_by_role("button", name="Copy the command").click()
        expect(panel(page).get_by_role("status")).to_have_text("Copied.")
        later()
        assert panel(page).get_by_role("status").text_content() == ""


def test_a_failure_leads_with_the_diagnosis_and_the_drivers_file_and_line(show):
    guards = ["drivers/iommu/dma-iommu.c", "kernel/dma/", "net/core/dev.c", "drivers/net/mine/"]
    evidence = {
        "actions": [write(b"ab", "live")],
        "traces": {"mapped by": ["dma_map", "my_fill+0x10 drivers/net/mine/rx.c:77"]},
    }
    failing = cell("exposed", name="firewall.a", guards=guards, evidence=evidence | {"command": "again"})
    judgement = judge(results_of(failing, cell("blocked", "shadow", name="firewall.a")))
    page = show(judgement)
    assert story.KEPT_MAPPED in ci.markdown(runs.report(judgement))
    for place in (page.locator(".finding"), panel(page)):
        for text in (story.KEPT_MAPPED, "drivers/net/mine/ drivers/iommu/dma-iommu.c", "drivers/net/mine/rx.c:77"):
            expect(place.get_by_text(text).first).to_be_in_viewport()
        expect(place).to_contain_text("shadow, booted with")
        place.get_by_role("link", name=re.compile(f"{failing.id}|Close")).click()


def test_the_baselines_diff_links_to_what_got_worse(visit):
    page = visit()
    worse = page.locator("#baseline + dl dt:text-is('worse') + dd")
    expect(worse).to_have_text(f"1 cell: {FAILING} (blocked to exposed, in a new variant)")
    worse.get_by_role("link").click()
    expect(panel(page)).to_have_id(FAILING)
    page.keyboard.press("Escape")
    expect(worse.get_by_role("link")).to_be_focused()


def test_an_inconclusive_cell_gives_its_reason_and_the_guests_last_words(show):
    lost = cell("inconclusive", reason="it did not boot", evidence={"failure": "x", "console": ["Kernel panic - oh"]})
    page = show(judge(results_of(lost, claims={})))
    expect(page.locator(".outcome")).to_contain_text("could not judge")
    expect(page.locator(".finding").get_by_text("Kernel panic")).to_be_in_viewport()
    link(page, lost.id).click()
    expect(panel(page).locator(".verdict")).to_have_text("inconclusive: it did not boot")
    expect(panel(page).get_by_text("Kernel panic")).to_be_in_viewport()
    expect(panel(page)).not_to_contain_text(re.compile("blocked by|exposed under|witness"))


def test_a_check_shows_its_causes_its_command_and_its_output(show):
    def cause(name, weakness, line):
        facts = {"protection": "strict", "device": "e1000e", "iommu": "intel", "cells": [ran.id], "count": 2}
        facts |= {"title": f"the title of {name}", "rule": "a rule", "call": "dma_unmap", "function": "my_clean"}
        return Breach(
            id=name, weakness=weakness, traces={"mapped by": ["dma_map", f"my_fill+0x1 {line}"]}, **facts
        ).model_dump()

    ran = cell("exposed", "strict", "unmapped", "check", causes=["wrong-size:my_clean", "address-beside:map"])
    ran.evidence = {"output": ["3 packets received"]}
    causes = [cause(ran.causes[0], None, "mine/rx.c:7"), cause(ran.causes[1], "subpage", "mine/tx.c:9")]
    page = show(judge(results_of(ran, causes=causes, scenarios={"check": {"summary": "The command is: ping $PEER"}})))
    expect(page.locator(".finding").first.get_by_text("my_fill, mine/rx.c:7")).to_be_in_viewport()
    expect(page.get_by_text("my_fill, mine/tx.c:9").first).to_be_hidden()
    link(page, ran.id).click()
    for text in ("ping $PEER", "3 packets received", "mine/rx.c:7", "mine/tx.c:9", "the title of wrong-size:my_clean"):
        expect(panel(page)).to_contain_text(text)
    expect(panel(page)).not_to_contain_text("unmapped")
    panel(page).get_by_role("link", name="address-beside:map").click()
    expect(page.locator(".accepted").get_by_text("my_fill, mine/tx.c:9").first).to_be_in_viewport()


def test_the_audit_keeps_a_functions_findings_together(visit):
    page = visit()
    expect(page.locator(".audit tbody th")).to_have_text(["twice", "twice", "other"])
    expect(page.get_by_text("2 of the 3 findings have no file and line")).to_contain_text("--vmlinux")
    page.get_by_label("Search the audit").fill("a.c:7")
    expect(page.locator(".audit tbody tr:visible")).to_contain_text(["double-read"])
    expect(page.locator(".audit tbody tr:visible")).to_have_count(1)


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_the_button_copies_the_command_exactly(visit, tmp_path, has_clipboard):
    command = "dmagate run --append 'a=\"<b>  &amp;\"' --kernel 'é\\'" + " --out 'a\tb'" * has_clipboard
    files.write_all(judge(results_of(cell("exposed", evidence={"command": command}))), tmp_path)
    page = visit("a.b.strict.e1000e.intel", tmp_path / files.PAGE, permissions=["clipboard-read", "clipboard-write"])
    page.evaluate("window.board = navigator.clipboard")
    if not has_clipboard:
        page.evaluate("void Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    panel(page).get_by_role("button", name="Copy the command").click()
    expect(panel(page).get_by_role("status")).to_have_text("Copied.")
    assert page.evaluate("board.readText()") == command


def test_a_narrow_window_keeps_the_row_names_and_the_panel(visit):
    page = visit(width=400)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.evaluate("document.querySelectorAll('.wide').forEach(each => each.scrollLeft = 9999)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    names = page.locator("th[scope=row]").evaluate_all("all => all.map(each => each.getBoundingClientRect().left)")
    assert len(names) > 10 and all(0 <= left < 50 for left in names)
    link(page, FAILING).click()
    assert panel(page).evaluate("e => [e.getBoundingClientRect().left, e.scrollWidth <= 400]") == [0, True]


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_the_figure_follows_dark_mode(visit, scheme, is_dark):
    pixels = imread(io.BytesIO(visit(color_scheme=scheme).locator("img").screenshot()))[..., :3]
    assert (pixels.mean() < 0.5) == is_dark
    labels = pixels[-18:]
    assert labels.max() - labels.min() > 0.6


def test_a_guests_text_stays_text_in_an_open_cell(visit, tmp_path):
    text = "</noscript></dialog><script>document.title=1</script>" + HOSTILE
    files.write_all(judge(hostile(text)), tmp_path)
    page = visit("c.d.strict.e1000e.intel", tmp_path / files.PAGE)
    expect(panel(page)).to_contain_text("</script><img src=x onerror=alert(1)>")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_cell_opens_without_the_script(visit):
    page = visit(java_script_enabled=False)
    link(page, FORWARD).click()
    expect(page.locator(".cell:visible h2")).to_have_text(FORWARD)


def test_a_cell_costs_a_few_elements_until_it_is_opened(visit, tmp_path):
    """This is what keeps a large page quick."""
    many = [
        each.model_copy(update={"id": f"{each.id}{copy}", "device": f"nic{copy}"})
        for copy in range(20)
        for each in RUN.cells
        if each.scenario in SCENARIOS and each.device == "e1000e"
    ]
    (tmp_path / "page.html").write_text(html.page(judge(results_of(*many))))
    assert visit(file=tmp_path / "page.html").locator("*").count() < 8 * len(many)
