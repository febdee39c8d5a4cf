#!/usr/bin/env python3
"""Compares inspan's perplexity on a text with that of transformers, for one checkpoint.

Other options, such as --tp 2, go to `inspan serve`. Only making the reference needs torch and transformers.
"""

import argparse
import http.client
import importlib
import json
import math
import re
import subprocess
from pathlib import Path
from typing import Any

from peers import INSPAN, output_of


def excerpt(path: Path, tokens: int) -> str:
    """Enough of the text for that many tokens, on one line."""
    return " ".join(path.read_text().split())[: 6 * tokens]


def tokenize(model: str, text: str) -> list[int]:
    command = [str(INSPAN), "run", model, "--raw", "-p", text, "-n", "1", "--json"]
    return list(json.loads(output_of(command))["prompt_ids"])


def log_probability(port: int, before: list[int], token: int) -> float:
    """The bias forces the token, and the server reports its probability from before the bias."""
    request = {"prompt": before, "max_tokens": 1, "temperature": 0, "logprobs": 0, "logit_bias": {token: 100}}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
    return float(json.load(connection.getresponse())["choices"][0]["logprobs"]["token_logprobs"][0])


def port_of(server: subprocess.Popen[str]) -> int:
    said = ""
    for line in server.stderr or []:
        if found := re.search(r"serving at http://.*:(\d+)", line):
            return int(found[1])
        said += line
    raise SystemExit(f"the server did not start:\n{said}")


def perplexity(model: str, options: list[str], tokens: list[int]) -> float:
    command = [str(INSPAN), "serve", model, "--port", "0", "--concurrency", "1", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = port_of(server)
            total = sum(log_probability(port, tokens[:i], tokens[i]) for i in range(1, len(tokens)))
        finally:
            server.terminate()
    return math.exp(-total / (len(tokens) - 1))


def transformers_reference(checkpoint: str, text: str, count: int) -> dict[str, Any]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    name = checkpoint.removeprefix("hf:")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:count]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        loss = model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss
    maker = f"transformers {transformers.__version__} in float32"
    return {
        "checkpoint": checkpoint,
        "by": maker,
        "perplexity": math.exp(loss),
        "text": text,
        "tokens": tokens,
    }


def load_reference(options: argparse.Namespace) -> dict[str, Any]:
    text = excerpt(options.text, options.tokens)
    if options.reference and options.reference.exists():
        saved = dict(json.loads(options.reference.read_text()))
        if (saved["checkpoint"], saved["text"]) != (options.checkpoint, text):
            raise SystemExit(f"{options.reference} is for another checkpoint, text or number of tokens")
        return saved
    reference = transformers_reference(options.checkpoint, text, options.tokens)
    if options.reference:
        options.reference.write_text(json.dumps(reference) + "\n")
    return reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", help="a folder, or hf:ORG/REPO")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--quant", help="the type that inspan imports it as, such as Q8_0")
    parser.add_argument("--reference", type=Path, help="keeps transformers' result for later runs")
    options, placement = parser.parse_known_args()
    reference = load_reference(options)
    tokens, expected = reference["tokens"], reference["perplexity"]
    print(f"{reference['by']}: {expected:.4f} over {len(tokens)} tokens", flush=True)
    model = options.checkpoint + (f":{options.quant}" if options.quant else "")
    if tokenize(model, reference["text"])[: len(tokens)] != tokens:
        raise SystemExit("inspan and transformers cut the text into different tokens")
    value = perplexity(model, placement, tokens)
    print(f"inspan: {value:.4f}, {100 * (value / expected - 1):+.2f}%")


if __name__ == "__main__":
    main()
