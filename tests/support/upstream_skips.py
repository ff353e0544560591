"""A pytest plugin: in CI, with ../shared present, a file that reads it may skip no test."""

import os

import pytest


def _fail_if_skipped(node, report):
    if not report.skipped or hasattr(report, "wasxfail") or not node.path.is_file():
        return
    if not (os.environ.get("CI") and (node.config.rootpath.parent / "shared").is_dir()):
        return
    *_, reason = report.longrepr
    if "needs a GPU" not in reason and "shared_path(" in node.path.read_text():
        report.outcome = "failed"
        report.longrepr = f"Tests of upstream tools' files must run in CI. {reason}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    _fail_if_skipped(item, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _fail_if_skipped(collector, report)
    return report
