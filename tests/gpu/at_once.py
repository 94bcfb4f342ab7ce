"""A pytest plugin that prints each failure as it happens, since a time limit may end the run."""

import os
import sys


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True)
