#!/usr/bin/env python3
"""Compares inspan with natively built peers on the same cores, and measures inspan's peak memory.

Runs alternate, because a shared machine drifts; each ratio is the median over the rounds.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import time
from pathlib import Path

from peers import INSPAN, output_of


def peak_bytes(process_id: int) -> int:
    """The high-water mark of a process's resident memory, or 0 once it has gone."""
    try:
        status = Path(f"/proc/{process_id}/status").read_text()
    except OSError:
        return 0
    return next((int(line.split()[1]) * 1024 for line in status.splitlines() if line.startswith("VmHWM")), 0)


def run_inspan(model: str, options: list[str]) -> dict[str, float]:
    peaks: dict[int, int] = {}
    with subprocess.Popen(
        [str(INSPAN), "bench", model, "--json", *options], stdout=subprocess.PIPE
    ) as process:
        while process.poll() is None:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            for process_id in [process.pid, *map(int, children)]:
                peaks[process_id] = max(peaks.get(process_id, 0), peak_bytes(process_id))
            time.sleep(0.2)
        output = process.communicate()[0]
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    result = json.loads(output)
    held = sum(rank["weight_bytes"] + rank["kv_bytes"] for rank in result["ranks"])
    rates = {"prefill": result["prefill_tok_s"], "decode": result["decode_tok_s"]}
    return rates | {"held": held, "peak": sum(peaks.values())}


def run_peers(commands: list[str], model: str, threads: int, prompt: int, output: int) -> dict[str, float]:
    """The best result of any peer with any of its settings, for each phase."""
    sizes = ["-m", model, "-t", str(threads), "-p", str(prompt), "-n", str(output), "-r", "1", "-o", "json"]
    best = {"prefill": 0.0, "decode": 0.0}
    for command in commands:
        # ik_llama.cpp prints other lines into its JSON.
        rows = re.findall(
            r'"n_gen": (\d+).*?"avg_ts": ([\d.]+)', output_of([*shlex.split(command), *sizes]), re.S
        )
        for generated, rate in rows:
            phase = "decode" if int(generated) > 0 else "prefill"
            best[phase] = max(best[phase], float(rate))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument(
        "peers", nargs="+", help="llama-bench of native builds, each with its flags: 'BIN -fa 0,1'"
    )
    parser.add_argument("--placement", default="--devices cpu:2 --threads 1 --tp 2")
    parser.add_argument("--peer-threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    prompt, output = arguments.prompt_tokens, arguments.output_tokens
    options = [*shlex.split(arguments.placement), f"--prompt-tokens={prompt}", f"--output-tokens={output}"]

    ours, theirs = [], []
    for _ in range(arguments.rounds):
        ours.append(run_inspan(arguments.model, options))
        theirs.append(run_peers(arguments.peers, arguments.model, arguments.peer_threads, prompt, output))

    for phase in ("prefill", "decode"):
        ratios = [mine[phase] / other[phase] for mine, other in zip(ours, theirs, strict=True)]
        mine, other = (statistics.median(run[phase] for run in runs) for runs in (ours, theirs))
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{phase}: inspan {mine:.1f} tok/s, peer {other:.1f}, ratio {ratio}")
    peak, held = max(run["peak"] for run in ours) / 1e6, ours[0]["held"] / 1e6
    print(f"memory: ranks hold {held:.0f} MB, all processes peak at {peak:.0f} MB")


if __name__ == "__main__":
    main()
