"""A run in KCIDB, the format in which KernelCI takes results."""

import json
import os
import re
from typing import Any

from dmagate.errors import UsageError
from dmagate.gate.cases import BAD, Case, Exit, Status
from dmagate.host import cache
from dmagate.reports.ci import Report
from dmagate.reports.wording import plain
from dmagate.results.model import KernelId, Verdict

VERSION = {"major": 5, "minor": 3}
NAME = "dmagate"
BUILD = "DMAGATE_KCIDB_BUILD"
MAX_EXCERPT = 16384
STATUSES = {Status.FAILS: "FAIL", Status.UNJUDGED: "ERROR", Status.SKIPPED: "SKIP", Status.UNCLAIMED: "DONE"}
OUTCOMES = {Exit.PASSED: "PASS", Exit.FAILED: "FAIL", Exit.CANNOT_JUDGE: "ERROR", Exit.NOTHING_APPLIES: "SKIP"}


def given_build() -> str:
    """The id of a build that the user's CI has submitted itself."""
    build = os.environ.get(BUILD, "").strip()
    if build and not (re.fullmatch(r"[a-z0-9_]+:.+", build) and build.isprintable()):
        raise UsageError(f"{BUILD} is '{build}', and has to be ORIGIN:ID, with an origin of a-z, 0-9 and _")
    return build


def _status(case: Case) -> str:
    """KCIDB's expected failure is a failure with an incident of a known issue."""
    if not case.cell and not case.breach:
        return "MISS"
    if case.status is Status.WAIVED and case.cell and case.cell.verdict is not Verdict.EXPOSED:
        return "SKIP" if case.only_lacks else "ERROR"
    exposed = case.breach or (case.cell and case.cell.verdict is Verdict.EXPOSED)
    return "FAIL" if case.is_known else STATUSES.get(case.status, "DONE" if exposed else "PASS")


def _path(case: Case) -> str:
    words = case.id.split(".")
    if breach := case.breach:
        words = ["cause", breach.id, breach.protection, breach.device, breach.iommu]
    return ".".join([NAME, *(re.sub(r"[^a-zA-Z0-9_-]", "_", word) or "_" for word in words)])


def _build(kernel: KernelId, build: str) -> dict[str, Any]:
    """All that is known of the source and the build is the image."""
    known = {"id": build, "origin": NAME, "comment": plain(f"Linux {kernel.release}")}
    architecture = re.sub(r"[^a-z0-9]", "_", kernel.architecture)
    return {"checkouts": [known], "builds": [known | {"checkout_id": build, "architecture": architecture}]}


def kcidb(report: Report) -> str:
    judgement, results = report.judgement, report.judgement.results
    build = given_build() or f"{NAME}:{plain(results.kernel.sha256)}"
    origin = build.partition(":")[0]
    # Another run of the same build gets other ids, unless it has the same results.
    run = cache.key(build, repr(results.settings), *(f"{case.id} {plain(case.why)}" for case in judgement.cases))

    def test(name: str, path: str, status: str, comment: str) -> dict[str, Any]:
        ids = {"id": f"{origin}:{run}-{plain(name)}", "build_id": build, "origin": origin}
        return ids | {"path": path, "status": status, "comment": plain(comment)}

    whole = test("gate", NAME, OUTCOMES[judgement.exit], report.summary)
    tests = [whole | {"environment": {"comment": plain(f"QEMU {results.qemu}")}}]
    issues, incidents = {}, []
    for case in judgement.cases:
        tests.append(test(case.id, _path(case), _status(case), case.why))
        if case.status in BAD:
            tests[-1]["log_excerpt"] = "\n".join(report.stories[case.id])[:MAX_EXCERPT]
        if case.is_known:
            known = plain(case.excuse or f"{case.name} {case.status}")
            issue, own = f"{origin}:{NAME}-{cache.key(known)}", tests[-1]["id"]
            issues[issue] = {"id": issue, "version": 1, "origin": origin, "comment": known}
            linked = {"issue_id": issue, "issue_version": 1, "test_id": own, "present": True}
            incidents.append({"id": own, "origin": origin, **linked})
    ours = {} if given_build() else _build(results.kernel, build)
    found = {"version": VERSION, **ours, "tests": tests, "issues": list(issues.values()), "incidents": incidents}
    return json.dumps(found) + "\n"
