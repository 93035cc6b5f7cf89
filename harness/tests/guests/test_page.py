"""report.html, in a real browser."""

import io

import pytest
from browser import chromium, violations
from helpers import cell, results_of
from matplotlib.image import imread
from playwright.sync_api import expect
from quick.test_findings import BENCH, RUN, against
from quick.test_reports import HOSTILE, hostile

from dmagate.audit.model import Audit
from dmagate.bench import rows
from dmagate.gate.rules import judge
from dmagate.reports import files, html
from dmagate.results import store
from dmagate.results.model import VariantOutcome, Verdict

FORWARD, HELD = (f"firewall.forward.{name}.e1000e.intel" for name in ("deferred", "strict"))
FAILING = "pool.handle.hardened.e1000e.intel"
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
    while page.evaluate("document.activeElement.hash") != f"#{FORWARD}":
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement !== document.body")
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
    panel(page).get_by_role("link", name="firewall.forward.off.e1000e.none").click()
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
    page.get_by_role("button", name="Copy the command").click()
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
    expect(page.locator(".cell:visible h3").first).to_have_text("To repeat it")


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
