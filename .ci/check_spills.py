"""Checks that no kernel spills registers or has a stack frame, on any architecture in ptxas's report.

usage: check_spills.py REPORT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ENTRY = re.compile(r"Compiling entry function '\w+' for '(\w+)'")
PROPERTIES = re.compile(r"Function properties for (\S+)")
MEMORY = re.compile(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads")


def problems(report: str) -> Iterator[str]:
    architecture = function = ""
    for line in report.splitlines():
        if match := ENTRY.search(line):
            architecture = match[1]
        elif match := PROPERTIES.search(line):
            function = match[1]
        elif (match := MEMORY.search(line)) and any(map(int, match.groups())):
            yield f"{function} on {architecture}: {match[0]}"
    # A report in another form must not pass for a clean one.
    if not 0 < len(ENTRY.findall(report)) <= len(MEMORY.findall(report)):
        yield "the report does not give every kernel's use of memory"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit("\n".join(problems(Path(sys.argv[1]).read_text())) or None)
