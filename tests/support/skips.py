"""Turns a skip into a failure unless a list allows it, so that a test cannot stop running unnoticed.

The check is on when SPECDEC_TEST_ALLOWED_SKIPS names the list, as in .ci/run. A report is changed in the
process that makes it, so the check works the same under pytest-xdist.
"""

import os
import re
import tomllib
from pathlib import Path

import pytest

VARIABLE = "SPECDEC_TEST_ALLOWED_SKIPS"


def matches(pattern, text):
    """Only `*` is special in a pattern, since the ids of tests hold brackets."""
    expression = ".*".join(re.escape(part) for part in pattern.split("*"))
    return re.fullmatch(expression, text, re.DOTALL) is not None


class SkipCheck:
    def __init__(self, path):
        self.path = path
        self.entries = tomllib.loads(path.read_text(encoding="utf-8")).get("skip", [])

    def allows(self, test_id, reason):
        return any(
            matches(entry["reason"], reason) and any(matches(test, test_id) for test in entry["tests"])
            for entry in self.entries
        )

    def checked(self, report):
        if not report.skipped or hasattr(report, "wasxfail"):  # pytest reports an expected failure as a skip
            return report
        _, _, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if not self.allows(report.nodeid, reason):
            report.outcome = "failed"
            report.longrepr = (
                f"Unlisted skip: {reason}\nMake {report.nodeid} run here, or list it in {self.path}."
            )
        return report

    # `tryfirst` makes these the outermost wrappers, which see a report after pytest's own have changed it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.checked((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return self.checked((yield))


def pytest_configure(config):
    if path := os.environ.get(VARIABLE):
        config.pluginmanager.register(SkipCheck(Path(path)))
