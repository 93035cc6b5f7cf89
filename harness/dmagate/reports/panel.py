"""The panel in which the page shows one cell."""

from collections.abc import Iterator
from itertools import islice

from dmagate.gate.cases import BAD, Case, Status
from dmagate.reports import markup, packet, story
from dmagate.reports.blame import Blame
from dmagate.reports.evidence import Evidence
from dmagate.reports.markup import text
from dmagate.reports.page import Page, weakness_of
from dmagate.reports.topic import Fact
from dmagate.results.model import CHECK, Cell, Verdict

ACCESSES = "access", "address", "bytes", "mapping", "data"
VARIANTS = "variants", "verdict", "hits in each one's trials", "reason or witness"


def _facts(case: Case, cell: Cell, shown: Evidence, page: Page, witnesses: dict[str, str]) -> str:
    """Those of an exposed cell end in what would block it, and what that costs."""
    facts = [Fact("the gate", f"It {case.status}{f': {case.why}' if case.why != cell.reason else ''}.")]
    if cell.mode and cell.mode != cell.protection:
        summary = known.summary if (known := page.results.claims.get(cell.mode)) else ""
        facts.append(Fact("mode found", f"{cell.mode}: {summary}" if summary else cell.mode))
    if case.status in BAD:
        facts += islice(Blame(case).facts(), 1)
    facts += story.diagnosis(case, shown, None)
    facts += [Fact("told", each) for each in shown.told]
    row, cost = list(story.row(cell, page.run)), ""
    if cell.verdict is Verdict.BLOCKED:
        facts.append(Fact("witness", "; ".join(dict.fromkeys(witnesses.values())) or "no witness on record"))
    elif remedy := page.run.remedy(cell):
        cost = markup.cost(cell.protection, remedy.protection, cell.device, page.results.kernel.sha256)
    elif cell.verdict is Verdict.EXPOSED:
        row = [Fact("blocked by", "no protection in these results")]
    return markup.facts(facts + row, page.links(cell), cost)


def _packet(shown: Evidence) -> str:
    if min(len(shown.packet.before), len(shown.packet.after)) < packet.SMALLEST:
        return ""
    title, rows = f"The packet's headers ({shown.variant})", []
    for field in packet.fields(shown):
        after = field.text(field.after)
        after = f"<mark>{after}</mark>" if field.changed_by == packet.DEVICE else after
        rows.append(f'<tr><th scope="row">{field.name}<td>{field.text(field.before)}<td>{after}<td>{field.changed_by}')
    whole = markup.pre([f"before {shown.packet.before.hex(' ', -4)}", f"after  {shown.packet.after.hex(' ', -4)}"])
    same = f"{markup.heading(title)}<p>The kernel held them as they were sent.</p>"
    changed = markup.table(title, ("field", "as sent", "after the fault", "changed by"), rows) if rows else same
    return changed + markup.details("All their bytes", whole)


def _accesses(cell: Cell, shown: Evidence) -> Iterator[str]:
    last = 0
    for each in shown.actions:
        if (gap := each.number - last - 1) > 0:
            yield f'<tr><td colspan="{len(ACCESSES)}" class="meta">{gap} more, not kept\n'
        last, note = each.number, each.role or (each.maker and f"a canary from {each.maker}")
        note = f" <i>{text(note)}</i>" if note else ""
        note += " <mark>had the effect</mark>" if shown.culprit and each.number == shown.culprit else ""
        yield (
            f'<tr><th scope="row">{text(each.action)}, {"accepted" if each.accepted else "refused"}'
            f"<td>{text(each.address)}<td>{each.length}<td>{text(each.mapping)}"
            f'<td class="data">{text(each.content(cell.weakness))}{note}\n'
        )


def _ledger(shown: Evidence) -> Iterator[str]:
    for each in shown.ledger:
        yield f"{'write' if each.get('write') else 'read '} {each.get('address')}, {each.get('length')} bytes"


def _variants(cell: Cell, shown: Evidence, witnesses: dict[str, str]) -> Iterator[str]:
    """Those that are alike share a row."""
    alike: dict[tuple[Verdict, str, str], list[str]] = {}
    for name, each in cell.variants.items():
        why = "; ".join(filter(None, (each.reason, witnesses.get(name))))
        for outcome, said in shown.controls.get(name, {}).items():
            kind = "" if outcome == "control" else f", {outcome.replace('_', ' ')}"
            why += "" if said in why else f" (aim control{kind}: {said})"
        tally = f"{each.hits} of {each.trials}" + (f"; retries: {each.retries}" if each.retries else "")
        alike.setdefault((each.verdict, tally, why), []).append(name)
    for (verdict, tally, why), names in alike.items():
        yield (
            f'<tr><th scope="row" class="names">{text(", ".join(names))}'
            f'<td class="{markup.verdict_class(verdict)}">{verdict}<td>{tally}<td class="prose">{text(why)}\n'
        )


def _parts(case: Case, cell: Cell, page: Page) -> Iterator[str]:
    shown, witnesses = Evidence.of(cell), story.witnesses(cell)
    yield f'<header><h2>{cell.id}</h2><a class="close" href="#matrix">Close</a></header>\n'
    yield f'<p class="verdict {markup.verdict_class(cell.verdict)}"><b>{cell.verdict}</b>: {text(cell.reason)}</p>\n'
    if about := page.results.scenarios.get(cell.scenario):
        hit = "" if cell.scenario == CHECK else f" It is a hit if {about.effect}. Weakness: {cell.weakness}."
        yield f'<p class="meta">{text(about.summary + hit)}</p>\n'
    yield _facts(case, cell, shown, page, witnesses)
    yield from (f'<section class="finding">{each.html}</section>\n' for each in page.causes_to_tell(cell))
    yield markup.blocks(shown.blocks) + markup.command(shown.command) + _packet(shown)
    if shown.actions:
        yield markup.table(f"What the adversary did ({shown.variant})", ACCESSES, _accesses(cell, shown))
    if shown.ledger:
        yield markup.details("The ledger: the device's honest accesses before that", markup.pre(_ledger(shown)))
    if len(cell.variants) > (1 if cell.scenario == CHECK else 0):
        yield markup.table("Variants", VARIANTS, _variants(cell, shown, witnesses))
    if shown.console and shown.console_of_boot:
        title = "The end of the boot's console, where lines may be of other cells"
        yield markup.details(title, markup.pre(shown.console), opened=cell.verdict is Verdict.INCONCLUSIVE)
    else:
        yield markup.blocks({"the console": shown.console})
    if case.status is not Status.FAILS:
        yield markup.blocks({"kernel files that guard this": story.files(cell, shown)})
    yield '<p><a href="#legend">What these words mean</a></p>\n'


def of(case: Case, cell: Cell, page: Page) -> str:
    """A browser that runs scripts keeps a <noscript> as one string, so a large page opens fast. page.js parses it."""
    weakness = text(weakness_of(cell.scenario, cell.weakness))
    labels = f'data-status="{case.status.name}" data-verdict="{cell.verdict}" data-weakness="{weakness}"'
    inner = f"<noscript>\n{''.join(_parts(case, cell, page))}</noscript>"
    return f'<dialog class="cell" id="{cell.id}" aria-label="{cell.id}" {labels}>{inner}</dialog>\n'
