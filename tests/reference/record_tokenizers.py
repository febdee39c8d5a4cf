"""Writes tokenizers/: small tokenizers with the rules of each family, and the ids that `tokenizers` gives.

python record_tokenizers.py             rewrites that folder
python record_tokenizers.py FOLDER...   writes expected.json beside each folder's own tokenizer.json; to check
                                        those, run the tests with INSPAN_TOKENIZERS=their parent folder
"""

import json
import re
import sys
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

HERE = Path(__file__).parent / "tokenizers"
TEXTS = [
    "It's 12345 or 3.14, isn't it? WE'LL see.",
    "parseHTTPResponse and camelCase, McDonald's",
    "  two spaces,\ta tab\n\nand lines \r\n        indented\n\n\n",
    "naïve café Привет 日本語 😀",
    "a/b/ ;\n// c:\n/d if (x<=10) {  return 'the end'; }",
    "नमस्ते दुनिया, สวัสดีที่นี่",
    "приВет ÉcoleÉté\u00a0\u00a0x\u3000 \u3000y ½٣٤٥٦ unmerged  ",
]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
OPENER = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def by_case(ending, digits):
    words = f"{OPENER}{CAPITAL}*{SMALL}+{ending}|{OPENER}{CAPITAL}+{SMALL}*{ending}|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES


O200K = by_case(CONTRACTIONS + "?", r"\p{N}{1,3}")
TEKKEN = by_case("", r"\p{N}")
CL100K = f"{CONTRACTIONS}|{OPENER}" + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
QWEN2 = CL100K.replace("{1,3}", "")
QWEN35 = f"{CONTRACTIONS}|{OPENER}" + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES


def byte_level(rule, whole_words=False, inverted=False):
    """It learns to merge across the rule's cuts, so that a wrong rule gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    to_bytes = tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=460, initial_alphabet=to_bytes.alphabet(), max_token_length=6)
    tokenizer.train_from_iterator(TEXTS, trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    # No merge leads to this word.
    vocabulary = learned["vocab"] | {"Ġunmerged": len(learned["vocab"])}
    tokenizer.model = models.BPE(vocabulary, list(map(tuple, learned["merges"])), ignore_merges=whole_words)
    split = pre_tokenizers.Split(Regex(rule), "removed" if inverted else "isolated", inverted)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def gemma(version):
    """Runs of spaces and of newlines, and HTML's tags, are tokens that it did not learn."""
    trained = Tokenizer(models.BPE())
    lines = [line for text in TEXTS[:3] for line in re.split("\n|▁▁+", text.replace(" ", "▁"))]
    trained.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=110, max_token_length=6))
    learned = json.loads(trained.to_str())["model"]
    given = ["\n", "\n\n", "▁▁", "▁▁▁▁", "</s>"]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *given, *learned["vocab"]]
    merges = [("\n", "\n"), ("▁", "▁"), ("▁▁", "▁▁"), *map(tuple, learned["merges"])]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    if version == 3:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in given])
    return tokenizer


def record(folder, tokenizer, texts, **expected):
    ids = {text: tokenizer.encode(text, add_special_tokens=False).ids for text in texts}
    expected = dict(size=tokenizer.get_vocab_size(), ids=ids) | expected
    (folder / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")


def family(name, published, tokenizer, stops, tags, hidden, start=None, nested=False, beyond=None):
    """An answer shows `tags`, though they are special, and not `hidden`.

    `published` is what llama.cpp's converter calls the rule. `beyond` is a token that has no embedding.
    """
    tokenizer.add_special_tokens([*stops, *tags, hidden, *([start] if start else [])])
    size = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([beyond] if beyond else [])
    folder = HERE / name
    folder.mkdir(parents=True, exist_ok=True)
    ids = dict(eos_token_id=[tokenizer.token_to_id(stop) for stop in stops])
    if start:
        ids["bos_token_id"] = tokenizer.token_to_id(start)
    # Gemma needs its start token even where its files do not say so.
    if start and not name.startswith("gemma"):
        opening = [(start, ids["bos_token_id"])]
        tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=opening)
    (folder / "tokenizer.json").write_text(tokenizer.to_str() + "\n")
    if not nested:
        (folder / "generation_config.json").write_text(json.dumps(ids) + "\n")
    config = dict(text_config=ids) if nested else dict(eos_token_id=2)
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    texts = [*TEXTS, "a  ".join([*tags, "b</s>"] if "</s>" not in stops else tags)]
    record(folder, tokenizer, texts, size=size, published=published, start=start, stops=stops, hidden=hidden)


def main():
    for folder in map(Path, sys.argv[1:]):
        record(folder, Tokenizer.from_file(str(folder / "tokenizer.json")), TEXTS)
    if sys.argv[1:]:
        return
    think = ["<think>", "</think>"]
    stops = ["<|im_end|>", "<|endoftext|>"]
    family("qwen3_next", "qwen2", byte_level(QWEN2), stops, think, "<|im_start|>")
    family("qwen35", "qwen35", byte_level(QWEN35), stops, think, "<|im_start|>", nested=True)
    stops = ["<|endoftext|>", "<|user|>", "<|observation|>"]
    family("glm", "glm4", byte_level(CL100K, True), stops, think, "<sop>")
    family("granite", "dbrx", byte_level(CL100K, inverted=True), ["<|end_of_text|>"], [], "<|start_of_role|>")
    stops = ["<|return|>", "<|endoftext|>", "<|call|>"]
    harmony = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    family("gpt_oss", "gpt-4o", byte_level(O200K, True), stops, harmony, "<|startoftext|>")
    family("minimax", "minimax-m2", byte_level(O200K, inverted=True), ["[e~["], think, "]~b]")
    family("tekken", "tekken", byte_level(TEKKEN, True), ["</s>"], ["[THINK]", "[/THINK]"], "[INST]", "<s>")
    stops = ["<eos>", "<end_of_turn>"]
    family("gemma3", "spm", gemma(3), stops, [], "<start_of_turn>", "<bos>", beyond="<image_soft_token>")
    stops = ["<eos>", "<turn|>", "<|tool_response>"]
    family("gemma4", "gemma4", gemma(4), stops, ["<|channel>", "<channel|>"], "<|turn>", "<bos>", nested=True)


if __name__ == "__main__":
    main()
