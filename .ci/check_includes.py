"""Checks that each folder of src/ includes only those that it USES in CMakeLists.txt, and what they use.

usage: check_includes.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY = re.compile(r"^inspan_library\((\w+)\s+USES([^)]*)\)", re.MULTILINE)
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def problems(root: Path) -> Iterator[str]:
    folders = {path.name for path in (root / "src").iterdir() if path.is_dir()}
    allowed: dict[str, set[str]] = {}
    for folder, uses in LIBRARY.findall((root / "CMakeLists.txt").read_text()):
        reach = {folder}
        for used in sorted(folders.intersection(uses.split())):
            # This leaves no way to make a cycle.
            if used not in allowed:
                yield f"CMakeLists.txt: {folder} USES {used}, which must be declared before it"
            reach |= allowed.get(used, set())
        allowed[folder] = reach
    for folder in sorted(folders):
        if folder not in allowed:
            yield f"CMakeLists.txt: src/{folder} has no inspan_library"
            continue
        for path in sorted((root / "src" / folder).rglob("*")):
            if path.suffix in (".cpp", ".h", ".cu", ".cuh"):
                for number, problem in wrong_includes(path, folders, allowed[folder]):
                    yield f"{path.relative_to(root)}:{number}: {problem}"


def wrong_includes(path: Path, folders: set[str], allowed: set[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            quote, name = match.groups()
            parts = name.split("/")
            if ".." in parts or (quote == '"' and parts[0] not in folders):
                yield number, f"name {name} by its path from src/"
            elif parts[0] in folders - allowed:
                yield number, f"{name} is out of reach; this folder may include {', '.join(sorted(allowed))}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
