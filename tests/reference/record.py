"""Records what transformers computes, for the import and template tests to compare against.

Needs torch, transformers, accelerate and tokenizers, which the tests themselves do not.

    python record.py                    rewrites the checkpoints in this folder
    python record.py experts            rewrites only the checkpoints that have experts
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

HERE = Path(__file__).parent
QUESTION = "Why is the sky blue?"
TEXTS = [
    QUESTION,
    "It's 12345 or 3.14, isn't it?",
    "  two spaces,\ta tab\n\nand lines \r\n",
    "naïve café 日本語 😀",
    "if (x<=10) { return 'the end'; }",
]
CORPUS = [*TEXTS, "the sky is blue and the sea is blue, then the ranks share the weights 123 1234"] * 3
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level_tokenizer(digits, whole_words):
    return trained_on_bytes([WORDS.replace("DIGITS", digits)], whole_words)


def trained_on_bytes(rules, whole_words, *steps):
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in rules]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, *steps, to_bytes])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet))
    return tokenizer


def deepseek_tokenizer():
    rules = [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ]
    return trained_on_bytes(rules, False)


def deepseek_v2_tokenizer():
    """Its letters are cut short here; the real rule lists those of every cased script."""
    rules = ["[\r\n]", r"\s?[A-Za-zµÀ-ÖØ-öø-ƺ]+", r"\s?[!-/:-~]+", r"\s+$", "[一-龥ࠀ-一가-\ud7ff]+"]
    return trained_on_bytes(rules, False, pre_tokenizers.Digits(individual_digits=True))


def sentencepiece_tokenizer():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([QUESTION, CORPUS[-1]], trainers.BpeTrainer(vocab_size=60))
    learned = json.loads(trained.to_str())["model"]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def record(model, tokenizer, name, stride):
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_dict=False
    )
    tokens, rows = list(prompt), []
    for _ in range(6):
        rows.append(model(torch.tensor([tokens])).logits[0, -1])
        tokens.append(int(rows[-1].argmax()))
    sampled = sorted({*range(0, len(rows[0]), stride), *tokens[len(prompt) :]})
    result = {
        "transformers": transformers.__version__,
        "question": QUESTION,
        "tokens": {text: tokenizer.encode(text) for text in TEXTS},
        "prompt_ids": prompt,
        "output_ids": tokens[len(prompt) :],
        "sampled": sampled,
        "logits": [[round(float(row[i]), 5) for i in sampled] for row in rows],
    }
    (HERE / f"{name}.json").write_text(json.dumps(result) + "\n")


def to_fp8(folder, block=(16, 24)):
    """Rewrites a checkpoint as DeepSeek publishes V3, with blocks that do not divide its matrices."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for key in [key for key in tensors if "_proj" in key]:
        weights = tensors[key].float()
        rows, columns = (torch.arange(size) // step for size, step in zip(weights.shape, block, strict=True))
        scales = torch.nn.functional.max_pool2d(weights.abs()[None], block, ceil_mode=True)[0] / 448
        tensors[key] = (weights / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        tensors[key + "_scale_inv"] = scales
        yield key, tensors[key].float() * scales[rows][:, columns]
    config = json.loads((folder / "config.json").read_text())
    tensors[f"model.layers.{config['num_hidden_layers']}.enorm.weight"] = torch.ones(config["hidden_size"])
    config["num_nextn_predict_layers"] = 1
    config["quantization_config"] = dict(quant_method="fp8", fmt="e4m3", weight_block_size=block)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def load_through_fp8(folder):
    """transformers multiplies FP8 only on a GPU, so it gets a copy with the weights that torch widened."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        path = Path(copy) / "model.safetensors"
        tensors = {key: value.float() for key, value in safetensors.torch.load_file(path).items()}
        safetensors.torch.save_file(tensors | dict(to_fp8(folder)), path)
        return transformers.AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32)


def tiny(name, backend, adds_start, dtype, shard_size="1GB", kind=None, stacked=False, fp8=False, **changes):
    backend.add_special_tokens(["<s>", "</s>"])
    start, end = backend.token_to_id("<s>"), backend.token_to_id("</s>")
    if adds_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )
    shape = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, vocab_size=330)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512)
    ids = dict(bos_token_id=start, eos_token_id=end)
    config = transformers.AutoConfig.for_model(kind or name, **shape | heads | ids | changes)
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in key else 0, 0.2)
    for key, buffer in model.named_buffers():
        if "correction_bias" in key:
            buffer.normal_(0, 0.1)
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(backend.to_str())
    if fp8:
        saved = load_through_fp8(folder)
    else:
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    record(saved, tokenizer, name, 5)


def record_experts():
    half = torch.bfloat16
    tiny("mixtral", sentencepiece_tokenizer(), True, half, intermediate_size=16, num_local_experts=3)
    experts = dict(moe_intermediate_size=8, num_experts_per_tok=3)
    tiny(
        "qwen3_moe",
        byte_level_tokenizer(r"\p{N}", False),
        False,
        half,
        stacked=True,
        num_experts=5,
        **experts,
    )
    yarn = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=64, rope_theta=10000.0)
    deepseek = experts | dict(n_routed_experts=8, n_group=4, topk_group=2, first_k_dense_replace=1)
    deepseek |= dict(kv_lora_rank=24, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=10)
    deepseek |= dict(num_key_value_heads=4, intermediate_size=32)
    tiny(
        "deepseek_v2",
        deepseek_v2_tokenizer(),
        True,
        half,
        q_lora_rank=None,
        topk_method="group_limited_greedy",
        routed_scaling_factor=4.0,
        rope_parameters=yarn | dict(mscale=0.707, mscale_all_dim=0.707),
        **deepseek,
    )
    third = deepseek | dict(q_lora_rank=20, kind="deepseek_v3")
    scaled = yarn | dict(mscale=1.0, mscale_all_dim=1.0)
    tiny("deepseek_v3", deepseek_tokenizer(), True, half, fp8=True, rope_parameters=scaled, **third)
    uneven = yarn | dict(mscale=1.3, mscale_all_dim=0.6)
    tiny(
        "deepseek_halves",
        deepseek_tokenizer(),
        True,
        half,
        rope_interleave=False,
        rope_parameters=uneven,
        **third,
    )


def main():
    torch.set_grad_enabled(False)
    record_experts()
    if sys.argv[1:] == ["experts"]:
        return
    llama3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    yarn = dict(rope_type="yarn", factor=4.0)
    short = dict(original_max_position_embeddings=128, rope_theta=10000.0)
    tiny(
        "llama",
        byte_level_tokenizer(r"\p{N}{1,3}", True),
        True,
        torch.bfloat16,
        "50kB",
        rope_parameters=llama3 | short,
        attention_bias=True,
    )
    tiny("mistral", sentencepiece_tokenizer(), True, torch.float16, head_dim=16)
    tiny(
        "qwen2",
        byte_level_tokenizer(r"\p{N}", False),
        False,
        torch.bfloat16,
        tie_word_embeddings=True,
        rope_parameters=yarn | short,
    )
    tiny("qwen3", byte_level_tokenizer(r"\p{N}", False), False, torch.bfloat16, head_dim=12)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    record(model, transformers.AutoTokenizer.from_pretrained(name), "smollm2", 199)


if __name__ == "__main__":
    main()
