"""Checks that each folder of src/ includes only those that it USES in CMakeLists.txt, and what they use.

usage: check_includes.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY = re.compile(r"^inspan_library\(([\w/]+)(?: FLAT)?\s+USES([^)]*)\)", re.MULTILINE)
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def library_of(name: str, libraries: set[str]) -> str | None:
    """The deepest folder with a library that holds the path `name`."""
    return next((str(folder) for folder in Path(name).parents if str(folder) in libraries), None)


def problems(root: Path) -> Iterator[str]:
    declared = LIBRARY.findall((root / "CMakeLists.txt").read_text())
    folders = {folder.replace("/", "_"): folder for folder, _ in declared}
    allowed: dict[str, set[str]] = {}
    for folder, uses in declared:
        reach = {folder}
        for used in (folders[target] for target in uses.split() if target in folders):
            # This leaves no way to make a cycle.
            if used not in allowed:
                yield f"CMakeLists.txt: {folder} USES {used}, which must be declared before it"
            reach |= allowed.get(used, set())
        allowed[folder] = reach
    for path in sorted((root / "src").iterdir()):
        if path.is_dir() and path.name not in allowed:
            yield f"CMakeLists.txt: src/{path.name} has no inspan_library"
    for path in sorted((root / "src").rglob("*")):
        library = library_of(str(path.relative_to(root / "src")), set(allowed))
        if library and path.suffix in (".cpp", ".h", ".cu", ".cuh"):
            for number, problem in wrong_includes(path, set(allowed), allowed[library]):
                yield f"{path.relative_to(root)}:{number}: {problem}"


def wrong_includes(path: Path, libraries: set[str], allowed: set[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            quote, name = match.groups()
            library = library_of(name, libraries)
            if ".." in name.split("/") or (quote == '"' and not library):
                yield number, f"name {name} by its path from src/"
            elif library and library not in allowed:
                yield number, f"{name} is out of reach; this folder may include {', '.join(sorted(allowed))}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
