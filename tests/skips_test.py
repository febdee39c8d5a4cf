"""In CI a test that skips fails, unless the hub withholds its model."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

SKIPS = {
    "a mark": "@pytest.mark.skipif(True, reason='no tool')\ndef test_it(): pass",
    "a call": "def test_it(): pytest.skip('no tool')",
    "a fixture": "@pytest.fixture\ndef tool(): pytest.skip('no tool')\ndef test_it(tool): pass",
    "a file": "pytest.skip('no tool', allow_module_level=True)",
}


def run(command, must_run, **variables):
    env = os.environ | {"INSPAN_TESTS_MUST_RUN": "1" if must_run else ""} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("kind", SKIPS)
def test_one_skip_among_python_tests_fails(kind, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "skipping_test.py").write_text(f"import pytest\n{SKIPS[kind]}\n")
    (tmp_path / "passing_test.py").write_text("def test_it(): pass\n")
    command = [sys.executable, "-m", "pytest", "-q", tmp_path]
    assert "1 passed, 1 skipped" in run(command, must_run=False).stdout
    done = run(command, must_run=True)
    assert done.returncode != 0 and "no tool, and INSPAN_TESTS_MUST_RUN is set" in done.stdout


def verdict(inspan, name, must_run, **variables):
    """As ctest judges a GoogleTest, to which the mark of a skip outweighs the exit code."""
    done = run([Path(inspan).with_name("inspan-tests"), f"--gtest_filter={name}"], must_run, **variables)
    assert "1 test from 1 test suite ran" in done.stdout
    return "skipped" if "[  SKIPPED ]" in done.stdout else "failed" if done.returncode else "passed"


def test_a_skip_in_googletest_fails(inspan, tmp_path):
    # The test needs unshare, which is not on this path.
    (tmp_path / "env").symlink_to(shutil.which("env"))
    name = "Hub.RefusesWhatCannotFitAndUsesAReadOnlyCache"
    assert verdict(inspan, name, must_run=False, PATH=str(tmp_path)) == "skipped"
    assert verdict(inspan, name, must_run=True, PATH=str(tmp_path)) == "failed"


@pytest.mark.parametrize(
    "status, expected",
    [(403, "skipped"), (404, "skipped"), (None, "skipped"), (200, "failed"), (500, "failed")],
)
def test_only_the_hubs_own_refusal_excuses_the_default_model(inspan, status, expected):
    class Hub(BaseHTTPRequestHandler):
        """Gives inspan a 404 whatever it asks, and answers a plain question about the file with `status`."""

        def do_GET(self):
            self.send_error(404)

        def do_HEAD(self):
            if status:
                self.send_response(status)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
        assert verdict(inspan, "Import.TheHubListsTheDefaultModel", must_run=True, **variables) == expected
        hub.shutdown()
