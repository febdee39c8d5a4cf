#!/usr/bin/env python3
"""Measures what speculative decoding gains for one user, and checks that the answer stays the same.

Runs alternate, because a shared machine drifts; each ratio is the median over the rounds.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from pathlib import Path
from typing import Any

INSPAN = Path(__file__).resolve().parent.parent / "build" / "inspan"
CODE = '''def mean_price(orders):
    """Returns the mean price of the orders that were paid."""
    paid = [order for order in orders if order.status == "paid"]
    if not paid:
        raise ValueError("there are no paid orders")
    return sum(order.price for order in paid) / len(paid)
'''
PROMPTS = {
    "edit code": f"Rename mean_price to average_price in this code, and print all of it:\n\n{CODE}",
    "explain": "Explain why the sky is blue.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--options", default="--devices cpu:2 --threads 1 --tp 2 -n 64 --seed 1")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    def run(prompt: str, flags: list[str]) -> Any:
        command = [str(INSPAN), "run", arguments.model, "--json", "-p", prompt, *flags]
        return json.loads(subprocess.check_output(command + shlex.split(arguments.options)))

    ways = {"plain": [], "lookup": ["--lookup"], "draft": ["--draft", arguments.draft]}
    for task, prompt in PROMPTS.items():
        rounds = [{way: run(prompt, flags) for way, flags in ways.items()} for _ in range(arguments.rounds)]
        for way in ways:
            rate = statistics.median(each[way]["decode_tok_s"] for each in rounds)
            gains = [each[way]["decode_tok_s"] / each["plain"]["decode_tok_s"] for each in rounds]
            same = all(each[way]["output_ids"] == each["plain"]["output_ids"] for each in rounds)
            print(
                f"{task}, {way}: {rate:.1f} tok/s, gain {statistics.median(gains):.2f} "
                f"({min(gains):.2f} to {max(gains):.2f}), {rounds[0][way]['guessed_tokens']} of "
                f"{len(rounds[0][way]['output_ids'])} drafted, {'the same' if same else 'ANOTHER'} answer",
                flush=True,
            )


if __name__ == "__main__":
    main()
