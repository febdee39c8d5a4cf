"""Files that inspan 0.1.0 wrote still open, and the JSON fields that it printed are still there.

It made all of released/ but shape.json, there, with lavapipe as two GPUs and INSPAN_CACHE=cache:

    inspan probe --devices Vulkan0,Vulkan1 --save topology.json
    inspan plan MODEL --topology topology.json SPLIT --save plan.json --json > plan_output.json
    inspan run MODEL --devices cpu:2 --plan plan.json PROMPT --json > run_output.json
"""

import json
import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "released"
MODEL = f"synthetic:{RELEASED / 'shape.json'}:Q8_0"
SPLIT = "--tp 2 --wire bf16 --overlap-from 32"
PROMPT = "--prompt-ids 1,5,9 -n 2 --temp 0"


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def fields(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(fields(inner, f"{path}/{key}") for key, inner in value.items()))
    return {path}.union(*(fields(inner, path) for inner in value)) if isinstance(value, list) else {path}


@pytest.fixture
def cache(tmp_path):
    return {"INSPAN_CACHE": str(shutil.copytree(RELEASED / "cache", tmp_path / "cache"))}


@pytest.mark.parametrize("devices", ["cpu:2", "CUDA0,CUDA1"])
def test_a_plan_runs_on_a_cached_model(cli, emulator, cache, devices):
    done = cli(
        f"run --devices {devices} {PROMPT} --json",
        MODEL,
        "--plan",
        RELEASED / "plan.json",
        env=emulator | cache,
    )
    now, then = json.loads(done.stdout), released("run_output")
    assert "generating" not in done.stderr
    assert (now["plan"], now["output_ids"]) == (then["plan"], then["output_ids"])
    assert fields(then) <= fields(now)


def test_a_topology_of_gpus_is_priced_as_it_was(cli, cache, tmp_path):
    path = tmp_path / "plan.json"
    now = cli.json(f"plan {SPLIT} --save", path, MODEL, "--topology", RELEASED / "topology.json", env=cache)
    then = released("plan_output")
    assert fields(then) <= fields(now)
    assert json.loads(path.read_text()) == released("plan")
    for rate in ("decode_tok_s", "prefill_tok_s"):
        assert now["plans"][0][rate] == pytest.approx(then["plans"][0][rate], rel=0.02)
    for rank, before in zip(now["plans"][0]["ranks"], then["plans"][0]["ranks"], strict=True):
        assert rank["activation_bytes"] <= before["activation_bytes"]
        assert rank == before | {"backend": "ggml", "activation_bytes": rank["activation_bytes"]}


def test_a_probe_of_gpus_keeps_its_fields(cli, emulator, cache, tmp_path):
    cli("probe --save", tmp_path / "rig.json", env=emulator | cache)
    assert fields(released("topology")) <= fields(json.loads((tmp_path / "rig.json").read_text()))
