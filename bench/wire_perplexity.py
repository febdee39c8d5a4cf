#!/usr/bin/env python3
"""Measures what each wire format costs a model's perplexity on a text, with two tensor-parallel ranks."""

import argparse
from pathlib import Path

from perplexity import excerpt, perplexity, tokenize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args()
    tokens = tokenize(options.model, excerpt(options.text, options.tokens))[: options.tokens]
    placement = "--devices cpu:2 --tp 2 --wire".split()
    results = {wire: perplexity(options.model, [*placement, wire], tokens) for wire in ("f32", "bf16", "q8")}
    for wire, value in results.items():
        print(f"{wire}: {value:.4f} over {len(tokens)} tokens, {100 * (value / results['f32'] - 1):+.2f}%")


if __name__ == "__main__":
    main()
