"""Present the results: as a table for people, as JUnit XML for a CI server, or as JSON."""

import json
import math
import re
from collections import Counter
from dataclasses import asdict
from xml.etree import ElementTree

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mindspeed_mm.testing.comparing.dtypes import tolerance_for
from mindspeed_mm.testing.comparing.parity import parity_tolerance

from .attention_cases import CASES
from .comparison import LIMITS
from .results import Result, Results

_FORMAT, _VERSION = "mindspeed-mm verify", 1
_UNFINISHED = "The run ended before this case did."
_VERDICTS = {
    "passed": Text("ok", "green"),
    "skipped": Text("skipped", "yellow"),
    "failed": Text("FAIL", "bold red"),
    "error": Text("ERROR", "bold red"),
    "unfinished": Text("ERROR", "bold red"),
}
_JUNIT_TAGS = {"failed": "failure", "error": "error", "unfinished": "error", "skipped": "skipped"}
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")  # such as a library's colour codes


def show(console: Console, results: Results) -> None:
    entries, layers = results.entries, {case.name for case in CASES}
    _show_table(console, [each for each in entries if each.case in layers], "parity", "golden")
    _show_table(
        console, [each for each in entries if each.case not in layers], "output", "gradients"
    )
    console.print("The figures are the largest relative errors. Their limits:")
    console.print(f"  {'':9}parity  golden  output and gradients")
    for name in dict.fromkeys(each.dtype for each in entries):
        dtype = getattr(torch, name)
        limits = parity_tolerance([dtype]), tolerance_for([dtype]), LIMITS[dtype]
        console.print(f"  {name:9}" + "   ".join(f"{limit:.0e}" for limit in limits))
    skipped = [each for each in entries if each.status == "skipped"]
    if reasons := {each.case: each.messages[0] for each in skipped}:
        lines = (f"{case}: {reason}." for case, reason in reasons.items())
        console.print("\n  ".join(["\nSkipped:", *lines]), soft_wrap=True)
    failed = [each for each in entries if each.is_bad]
    for each in failed:
        lines = (line for message in _messages(each) for line in message.splitlines())
        console.print("\n  ".join([f"\n{each.case} in {each.dtype}:", *lines]), soft_wrap=True)
    counts = f"{len(entries) - len(failed) - len(skipped)} passed, {len(failed)} failed"
    console.print(f"\n{counts}, {len(skipped)} skipped." if skipped else f"\n{counts}.")
    if len(skipped) == len(entries):
        console.print("Nothing was verified. Choose other cases, or another layout.")


def _show_table(console: Console, entries: list[Result], *columns: str) -> None:
    table = Table("case", "", "dtype", *columns, "", box=None, pad_edge=False)
    previous = None
    for each in entries:
        names = ("", "") if each.case == previous else (each.case, each.summary)
        errors = (f"{each.errors[name]:.0e}" if name in each.errors else "" for name in columns)
        table.add_row(*names, each.dtype, *errors, _VERDICTS[each.status])
        previous = each.case
    if entries:
        console.print(table, "")


def as_json(results: Results) -> str:
    def described(result: Result) -> dict[str, object]:
        # JSON has no infinity, which is the error of a NaN or of a wrong shape.
        errors = {name: x if math.isfinite(x) else None for name, x in result.errors.items()}
        return asdict(result) | {"errors": errors, "messages": _messages(result)}

    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "ok": results.is_ok,
        "setup": results.setup,
        "cases": [described(each) for each in results.entries],
    }
    return json.dumps(content, indent=2) + "\n"


def as_junit(results: Results) -> str:
    entries, name = results.entries, f"verify {results.setup['layout']}"
    counts = Counter(_JUNIT_TAGS.get(each.status) for each in entries)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(entries)),
        failures=str(counts["failure"]),
        errors=str(counts["error"]),
        skipped=str(counts["skipped"]),
        time=f"{sum(each.seconds for each in entries):.3f}",
    )
    properties = ElementTree.SubElement(suite, "properties")
    for key, value in results.setup.items():
        ElementTree.SubElement(properties, "property", name=key, value=value)
    for each in entries:
        facts = {"classname": name, "name": f"{each.case}[{each.dtype}]"}
        case = ElementTree.SubElement(suite, "testcase", facts, time=f"{each.seconds:.3f}")
        if tag := _JUNIT_TAGS.get(each.status):
            lines = [_NOT_IN_XML.sub("", message) for message in _messages(each)]
            ElementTree.SubElement(case, tag, message=lines[0]).text = "\n".join(lines)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _messages(result: Result) -> tuple[str, ...]:
    return (_UNFINISHED,) if result.status == "unfinished" else result.messages
