"""Run the conformance suite on a backend. The exit status is 1 if a check fails or if none can run."""

from __future__ import annotations

import argparse
import textwrap
import traceback
from typing import TYPE_CHECKING

from mmops._core.op import dtype_name
from mmops.cli import UsageError
from mmops.cli._output import with_progress

if TYPE_CHECKING:
    from mmops.testing.conformance import Case
    from mmops.testing.report import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="a name that `mmops info` lists")
    parser.add_argument("ops", nargs="*", metavar="op", help="check only these ops (default: all)")
    parser.add_argument("--device", help="such as cuda:0 (default: the last device of each type served)")
    parser.add_argument("--dtype", action="append", type=str.lower, help="such as float32 (default: all)")
    parser.add_argument("--verbose", action="store_true", help="print each check as it ends")
    parser.add_argument("--simulate-mlu", action="store_true", help="first add two simulated MLUs")
    parser.add_argument("--traceback", action="store_true", help="print the traceback of each failure")


def run(options: argparse.Namespace) -> int:
    from mmops.testing import conformance, simulate_mlu
    from mmops.testing.report import Report

    if options.simulate_mlu:
        try:
            simulate_mlu()
        except RuntimeError as error:
            raise UsageError(str(error)) from error
    try:
        cases = list(conformance.cases([options.backend], options.ops, options.device))
    except ValueError as error:
        raise UsageError(str(error)) from error
    cases = _of_dtypes(cases, options.dtype) if options.dtype else cases
    cases.sort(key=lambda case: case.check.__name__ != "values")  # They say most of a run that is cut short.
    outcomes = []
    for case in cases if options.verbose else with_progress(cases, list(map(str, cases))):
        result, failure = _run(case, options.traceback)
        outcomes.append((result, "" if options.verbose else failure))
        if options.verbose:
            print(failure.rstrip() or f"{result.status} {case}", flush=True)
    for _, failure in outcomes:
        print(failure, end="")
    report = Report([result for result, _ in outcomes])
    print(report)
    return 0 if report.ok else 1


def _of_dtypes(cases: list[Case], names: list[str]) -> list[Case]:
    known = dict.fromkeys(dtype_name(case.dtype) for case in cases)
    for name in names:
        if name not in known:
            raise UsageError(f"--dtype must be one of {', '.join(known)} for these ops, got {name!r}")
    return [case for case in cases if dtype_name(case.dtype) in names]


def _run(case: Case, with_traceback: bool) -> tuple[Result, str]:
    """Return how a case ended, and what to print about its failure."""
    from mmops.testing import conformance, report

    try:
        case.run()
    except conformance.NotProvided as reason:
        return case.result(report.NOT_PROVIDED, str(reason)), ""
    except Exception as error:
        detail = traceback.format_exc() if with_traceback else str(error)
        return case.result(report.FAILED), f"FAILED {case}\n{textwrap.indent(detail.strip(), '    ')}\n\n"
    return case.result(report.PASSED), ""
