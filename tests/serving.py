"""A running `inspan serve` for the tests, and a model whose answers are scripted."""

import json
import os
import re
import signal
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai

REFERENCE = Path(__file__).parent / "reference"
TINY = "synthetic:tiny:f16"
ENDLESS = {"max_tokens": 100000, "extra_body": {"ignore_eos": True}}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, model, options, env=None, key="none"):
        self.errors = tempfile.TemporaryFile()
        command = [os.environ["INSPAN_BINARY"], "serve", str(model), "--port", "0", *options.split()]
        self.process = subprocess.Popen(command, stderr=self.errors, env=os.environ | (env or {}))
        self.key = key

    def __enter__(self):
        try:
            eventually(lambda: "serving at" in self.log() or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.process.kill()
            raise
        self.url, port = re.search(r"serving at (http://.*:(\d+))", self.log()).groups()
        self.address = ("127.0.0.1", int(port))
        headers = {"Authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False)
        self.client = openai.OpenAI(
            base_url=self.url + "/v1", api_key=self.key, max_retries=0, http_client=self.http
        )
        return self

    def __exit__(self, failure, *_):
        self.http.close()
        self.process.terminate()
        try:
            code = self.process.wait(2 if failure else 30)
        finally:
            self.process.kill()
            print(self.log())
        # A sanitizer's report may come from a worker, whose exit code we never see.
        assert code == 0 and "Sanitizer" not in self.log()

    def log(self):
        return os.pread(self.errors.fileno(), 1 << 20, 0).decode()

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def prompt(self, messages, **fields):
        """The text that the template makes of a chat."""
        tokens = self.http.post("/tokenize", json={"messages": messages} | fields).json()["tokens"]
        return self.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    def status(self):
        return self.http.get("/status").json()

    def replica(self, index=0):
        return self.status()["replicas"][index]

    def metric(self, name):
        """The sum of all samples whose name and labels start like this."""
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("inspan_" + name))

    def kill_worker(self):
        worker = eventually(lambda: self.replica()["process"])
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: self.replica()["process"] != worker)


def joined(chunks, field="content"):
    return "".join(getattr(chunk.choices[0].delta, field, None) or "" for chunk in chunks if chunk.choices)


# Each token is followed by the next of its chain. "â", "Ĥ" and "¬" are the three bytes of a euro sign.
MARKUP = "<img src=x onerror=\"document.title='run'\">"
THOUGHT = ["<think>", "\nLet me see.\n", "</think>"]
CHAINS = [
    ["[ask]", *THOUGHT, "\n\nIt costs ", "â", "Ĥ", "¬", "42. ", "The E", "ND.", "</s>"],
    ["[markup]", MARKUP, "</s>"],
    ["[loop]", "and on ", "and on "],
]
POISON = "[poison]"
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'no' %}{{ raise_exception('Not that') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}{% endfor %}{% if opened %}<think>{% endif %}"
)


def write_scripted_model(folder, chains=CHAINS, template=TEMPLATE):
    """A checkpoint whose layer adds nothing, so that the last token alone decides the next."""
    tokenizer = json.loads((REFERENCE / "qwen2" / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    for text in [POISON, *(text for chain in chains for text in chain)]:
        if text not in ids:
            ids[text] = len(ids)
            tokenizer["added_tokens"].append({"id": ids[text], "content": text, "special": False})
    steps = [pair for chain in chains for pair in zip(chain, chain[1:], strict=False)]
    width = 32 * (len(steps) // 32 + 1)
    embedding, head = ([0.0] * (len(ids) * width) for _ in range(2))
    for axis, (text, following) in enumerate(steps):
        embedding[ids[text] * width + axis] = 1
        head[ids[following] * width + axis] = 10
    embedding[ids[POISON] * width + width - 1] = 1

    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": [1.0] * width}
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{name}"] = [1.0] * width
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = [0.0] * (width * width)
    # The poison's value overflows the 16 bits of the cache, and all that follows from it is NaN.
    tensors["model.layers.0.self_attn.v_proj"][width - 1] = 60000
    header, data = {}, b""
    for name, values in tensors.items():
        shape = [width] if len(values) == width else [len(values) // width, width]
        offsets = [len(data), len(data) + 2 * len(values)]
        header[name + ".weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}e", *values)
    encoded = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    sizes = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    files = {
        "config": {"model_type": "llama", "vocab_size": len(ids), "max_position_embeddings": 100000} | sizes,
        "tokenizer": tokenizer,
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
