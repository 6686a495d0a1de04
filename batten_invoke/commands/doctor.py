"""`inv doctor`: print the report of each check."""

import json

from batten_invoke.messages import print_message
from batten_invoke.onboarding.diagnostics import CheckReport, run_diagnostics


def run_doctor(*, as_json: bool = False) -> int:
    """Return 2 if a check could not run, or else 1 if one found a fault. Warnings do not count."""
    reports = []
    for report in run_diagnostics():
        print_message(_format_report(report))
        reports.append(report)
    if as_json:
        print(json.dumps({"reports": list(map(_build_report_json, reports))}))
    states = {report.state for report in reports}
    return 2 if "unknown" in states else int("fault" in states)


def _format_report(report: CheckReport) -> str:
    heading = f"{report.state:8}{report.subject:11}"
    text = "\n".join(f"{each.problem}\n  {each.remediation}" for each in report.diagnostics)
    return heading + (text or report.summary).replace("\n", "\n" + " " * len(heading))


def _build_report_json(report: CheckReport) -> dict[str, object]:
    return {
        "subject": report.subject,
        "state": report.state,
        "summary": report.summary,
        "findings": [{"problem": d.problem, "cure": d.remediation} for d in report.diagnostics],
    }
