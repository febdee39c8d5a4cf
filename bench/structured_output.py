#!/usr/bin/env python3
"""Measures decoding under JSON schemas against free decoding, with a real vocabulary.

The model has random weights, so it nearly always wants a token that the schema forbids, and it is small, so
that a token takes about as long as a large model's on a GPU. Each request has a schema that the server has
not seen. Runs alternate, because a shared machine drifts; each ratio is the median over the rounds.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import struct
import tempfile
from pathlib import Path
from typing import Any

from serving import Server, random_prompt, serve, spread

WIDTH = 1024
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "unfiltered": {},
    "top-k 40, top-p 0.95": {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
}
FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "kind": {"enum": ["book", "film", "record"]},
    "year": {"type": "integer", "minimum": 1900, "maximum": 2100},
    "code": {"type": "string", "pattern": "^[A-Z]{3}-[a-z0-9]{4,12}$"},
    "added": {"type": "string", "format": "date"},
    "lent": {"type": "boolean"},
}
SCHEMAS = {
    "text": {"type": "string", "minLength": 5000, "maxLength": 100000},
    "records": {"type": "array", "minItems": 100, "items": {"properties": FIELDS, "required": list(FIELDS)}},
}


def write_model(folder: Path, tokenizer: Path, layers: int) -> None:
    content = json.loads(tokenizer.read_text())
    size = 1 + max(token["id"] for token in content["added_tokens"])
    shapes = {"embed_tokens": [size, WIDTH], "norm": [WIDTH]}
    for layer in range(layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"layers.{layer}.{name}"] = [WIDTH]
        for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
            shapes[f"layers.{layer}.{name}_proj"] = [WIDTH, WIDTH]
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    generator = random.Random(1)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(json.dumps(header))) + json.dumps(header).encode())
        for shape in shapes.values():
            for _ in range(math.prod(shape) // WIDTH):
                # A random sign and mantissa, at a size of about 1 for a norm and 0.06 for a matrix.
                row = bytearray(generator.randbytes(2 * WIDTH))
                row[1::2] = row[1::2].translate(b"\x3d\xbd" * 128 if len(shape) == 2 else b"\x3f" * 256)
                file.write(row)
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_attention_heads": 16, "num_hidden_layers": layers, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    shutil.copy(tokenizer, folder / "tokenizer.json")


def rate(server: Server, tokens: int, seed: int, schema: Any, sampling: dict[str, Any]) -> float:
    fields = dict(sampling)
    if schema:
        name = f"answer{random.getrandbits(30)}"
        fields["json_schema"] = {"properties": {name: schema}, "required": [name]}
    answer = server.complete(random_prompt(8, seed), tokens, seed, **fields)
    assert answer.tokens == tokens
    return (tokens - 1) / (answer.times[-1] - answer.times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json")
    parser.add_argument("--placement", default="--devices cpu --context 1024")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), arguments.tokenizer, arguments.layers)
        os.environ["INSPAN_CACHE"] = folder
        with serve(f"{folder}:Q8_0", arguments.placement) as server:
            for way, sampling in SAMPLINGS.items():
                kinds = {"free": None} | SCHEMAS
                rounds = [
                    {kind: rate(server, arguments.tokens, seed, kinds[kind], sampling) for kind in kinds}
                    for seed in range(arguments.rounds)
                ]
                ratios = (
                    f"{kind} {spread([each[kind] / each['free'] for each in rounds])}" for kind in SCHEMAS
                )
                free = statistics.median(each["free"] for each in rounds)
                print(f"{way}: free {free:.0f} tok/s; {'; '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
