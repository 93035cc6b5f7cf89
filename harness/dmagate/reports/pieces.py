"""Tells each missing piece of the set-up once: what it costs, its fix, and the waiver that accepts it."""

import json
from collections.abc import Iterator

from dmagate.gate.cases import Case
from dmagate.gate.rules import RunJudgement, lacking
from dmagate.reports.topic import Fact, Topic, count, some


def of(judgement: RunJudgement) -> Iterator[Topic]:
    found: dict[str, list[tuple[Case, str]]] = {}
    for case in judgement.cases:
        for variant in lacking(case.cell).values() if case.cell else ():
            found.setdefault(variant.lacks, []).append((case, variant.reason))
    for piece, variants in found.items():
        ids = list(dict.fromkeys(case.id for case, _ in variants))
        facts = [Fact("not run", f"{count(len(variants), 'variant')} in {count(len(ids))}: {some(ids, 3)}", ids)]
        facts += [Fact("fix", fix) for fix in dict.fromkeys(fix for _, fix in variants)]
        if reasons := [case.accepted[piece] for case, _ in variants if piece in case.accepted]:
            facts.append(Fact("waived", f"{len(reasons)} of them: {some(reasons, 3, '; ')}"))
        toml = []
        if len(reasons) < len(variants):
            facts.append(Fact("or accept it", "put this in a file, and give that to --waivers"))
            toml = ["[[waiver]]", 'cell = "*"', f"lacks = {json.dumps(piece)}", 'reason = "our set-up lacks it"']
        yield Topic(f"The set-up lacks {piece}", facts, toml)
