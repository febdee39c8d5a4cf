"""The check of the direction of includes, on a copy of the real tree."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def tree(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    return tmp_path


def problems(tree):
    done = subprocess.run(
        [sys.executable, ROOT / ".ci/check_includes.py", tree], capture_output=True, text=True
    )
    assert done.returncode == (1 if done.stderr else 0)
    return done.stderr


def test_a_folder_may_include_what_its_uses_use(tree):
    (tree / "src/planner/new.cpp").write_text('#include <vector>\n#include "base/range.h"\n')
    assert problems(tree) == ""


@pytest.mark.parametrize(
    ("file", "header", "words"),
    [
        ("base/new.h", '"cli/options.h"', "cli/options.h is out of reach"),
        ("chat/jinja/new.cpp", "<sharding/plan.h>", "may include base, chat"),
        ("backend/new.cpp", '"backend/cpu/pages.h"', "backend/cpu/pages.h is out of reach"),
        ("base/new.cpp", '"base/../cli/options.h"', "by its path from src/"),
        ("base/new.cpp", '"log.h"', "by its path from src/"),
    ],
)
def test_a_wrong_include_is_named(tree, file, header, words):
    (tree / "src" / file).write_text(f"\n#include {header}\n")
    found = problems(tree)
    assert found.startswith(f"src/{file}:2: ") and words in found


def test_a_cycle_and_an_undeclared_folder_are_named(tree):
    lists = tree / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("(formats USES", "(formats USES hub"))
    (tree / "src/extra").mkdir()
    found = problems(tree)
    assert "formats USES hub, which must be declared before it" in found
    assert "src/extra has no inspan_library" in found
