import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from helpers import cell, results_of
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dmagate.gate.rules import judge
from dmagate.reports import ci, html, ktap, runs, terminal
from dmagate.results import store
from dmagate.results.model import VariantOutcome

HOSTILE = '<img src=x onerror=alert(1)>\x1b[2J\x00\nok 9 fake\n[link](http://x) `|` [bold]\u202e"]]>'


def hostile(text):
    evidence = {"console": [text], "failure": text, "command": text, "told": [text], "variant": text, "detail": text}
    evidence |= {"actions": [{"action": text, "data": text}], "packet": {"before": text, "after": text}}
    evidence |= {"report": [text], "traces": {text: [text]}, "controls": {text: {text: text}}}
    bad = cell("inconclusive", reason=text, evidence=evidence, variants={text: "inconclusive"}, guards=[text])
    bad.stray_report = text
    held = cell("blocked", name="g.h", variants={text: "blocked"})
    held.variants[text].witness = text
    held.variants["x" + text] = VariantOutcome(verdict="inconclusive", reason=text, lacks=text)
    held.in_force = True
    cells = bad, cell("exposed", name="c.d", evidence=evidence), cell("n/a", name="e.f", reason=text), held
    return results_of(*cells, kernel={"release": text, "sha256": text})


def tags_of(page):
    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [name for name, _ in attributes]))
    parser.feed(page)
    return [tag for tag in tags if tag[0] != "mark"]


@settings(max_examples=40)
@example(HOSTILE)
@given(st.text(min_size=1))
def test_guest_text_stays_text(text):
    judgement = judge(hostile(text))

    suite = ElementTree.fromstring(ci.junit(runs.report(judgement)))[0]
    assert [case[0].tag for case in suite.iter("testcase")] == ["error", "failure", "skipped", "error"]

    outcomes = [line for line in ktap.tap(runs.report(judgement)).splitlines()[2:] if line[0] not in "# "]
    assert [re.match(r"(not )?ok \d", line)[0] for line in outcomes] == ["not ok 1", "not ok 2", "ok 3", "not ok 4"]

    def outside_code(judgement):
        unfenced = re.sub(r"(?m)^```toml\n([^`].*\n)+?```$", "", ci.markdown(runs.report(judgement)))
        return re.sub(r"(`+)(?!`).+?(?<!`)\1(?!`)", "", unfenced)

    assert outside_code(judgement) == outside_code(judge(hostile("x")))


@settings(max_examples=40)
@example(HOSTILE)
@given(st.text(min_size=1))
def test_guest_text_adds_nothing_to_the_page(text):
    assert tags_of(html.page(judge(hostile(text)))) == tags_of(html.page(judge(hostile("x"))))


def test_report_writes_every_format_and_no_control_character(command, tmp_path):
    store.save(hostile(HOSTILE), tmp_path)
    ran = command("report results.json").exits(1)
    texts = [(tmp_path / name).read_text() for name in ("junit.xml", "results.tap", "summary.md", "report.html")]
    assert all("c.d.strict" in text and not set(text) & set("\x1b\x00\u202e") for text in (*texts, ran.stdout))
    assert command("report results.json --format tap").stdout == texts[1]


def test_reports_are_not_green_when_the_exit_code_is_not():
    for unfinished in (results_of(cell("blocked"), complete=False), results_of(cell("n/a"))):
        assert "not ok 2 gate" in ktap.tap(runs.report(judge(unfinished)))
        assert 'errors="1"' in ci.junit(runs.report(judge(unfinished)))


def test_a_terminal_that_knows_only_ascii(dmagate, tmp_path):
    store.save(results_of(cell("exposed", reason="café")), tmp_path)
    assert r"caf\xe9" in dmagate("report results.json", env={"PYTHONIOENCODING": "ascii"}).exits(1).stdout


def test_every_report_shows_the_witness_of_a_blocked_variant(capsys):
    found = cell("exposed", weakness="pool", variants={"hit": "exposed", "aimed": "blocked", "own": "blocked"})
    found.variants["aimed"].witnessed, found.variants["aimed"].witness = True, "an aim control"
    found.variants["own"].witnessed = False
    judgement = judge(results_of(found))
    for text in (html.page(judgement), *(writer(runs.report(judgement)) for writer in (ci.junit, ktap.tap))):
        assert "witnessed: an aim control" in text
        assert "not witnessed" in text
    terminal.show(judgement)
    assert "1 of 2 blocked variants are witnessed" in capsys.readouterr().out


def test_a_failure_shows_its_detail(capsys):
    terminal.show(judge(results_of(cell("exposed", evidence={"detail": "length 65"}))))
    assert "    detail: length 65" in capsys.readouterr().out.splitlines()[:4]
