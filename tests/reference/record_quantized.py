"""Writes quantized/: a small matrix as each quantiser's own code stores it, and as that code reads it back.

Needs what record.py needs, compressed-tensors and omegaconf. From autoawq, auto-gptq and nvidia-modelopt it
needs only the sources (`pip install --no-deps`), of which it runs single files.

    python record_quantized.py
"""

import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HERE = Path(__file__).parent / "quantized"
ROWS, COLUMNS = 16, 128
NAME = "model.language_model.layer."


def without_initializers(*packages):
    """Their __init__ files import CUDA extensions and old versions of transformers."""
    for package in packages:
        top, *rest = package.split(".")
        root = (
            sys.modules[top].__path__[0]
            if rest
            else importlib.util.find_spec(top).submodule_search_locations[0]
        )
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(Path(root, *rest))]


def weights(columns=COLUMNS, rows=ROWS):
    return torch.randn(rows, columns) * (0.02 + 0.2 * torch.rand(rows, 1)) * torch.linspace(0.5, 1.5, columns)


def integer_grid(matrix, groups, bits, symmetric):
    """The scale and zero point of each row's groups. `groups` names each column's."""
    parts = [matrix[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low.clamp(max=0)) / (2**bits - 2)).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(
        min=0
    )


def linear_of(matrix):
    linear = torch.nn.Linear(matrix.shape[1], matrix.shape[0], bias=False)
    linear.weight.data = matrix
    return linear


def awq(matrix, group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros = integer_grid(matrix, torch.arange(matrix.shape[1]) // group, 4, False)
    layer = WQLinear_GEMM.from_linear(linear_of(matrix), 4, group, scales=scales.T, zeros=zeros.T)
    decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T
    return layer.state_dict(), decoded, dict(quant_method="awq", bits=4, group_size=group, version="gemm")


def gptq(matrix, bits, group, symmetric, act_order=False, version=1, positive=False):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    columns = matrix.shape[1]
    groups = (torch.randperm(columns) if act_order else torch.arange(columns)) // (
        group if group > 0 else columns
    )
    scales, zeros = integer_grid(matrix, groups, bits, symmetric)
    layer = QuantLinear(bits, group, columns, matrix.shape[0], False)
    layer.pack(linear_of(matrix), scales, zeros, groups.int())
    decoded = layer(torch.eye(columns)).T
    state = layer.state_dict() | dict(scales=layer.scales.half())
    # GPTQModel converts between its two formats by adding to whole words.
    ones = 0x11111111 if bits == 4 else 0x01010101
    if positive:
        # AutoGPTQ cannot store a zero point of 0. Lowering the first row's to it raises that row's weights.
        state["qzeros"][:, 0] -= zeros[0].int()
        decoded[0] += (zeros[0] * scales[0])[groups]
    if version == 2:
        state["qzeros"] += ones
    config = dict(quant_method="gptq", bits=bits, group_size=group, sym=symmetric, desc_act=act_order)
    return state, decoded, config | (dict(checkpoint_format="gptq_v2") if version == 2 else {})


def compressed(matrix, form, **arguments):
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    rows, columns = matrix.shape
    tall, wide = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or columns,
    )
    low, high = (sign * torch.max_pool2d(sign * matrix[None], (tall, wide))[0] for sign in (-1, 1))
    state = dict(weight=matrix)
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
    scales, state["weight_zero_point"] = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"] = scales.bfloat16().float()
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    decoded = compressor.decompress(stored, scheme)["weight"]
    if stored["weight_scale"].dtype == torch.float32:
        stored["weight_scale"] = stored["weight_scale"].bfloat16()
    groups = dict(group_0=json.loads(scheme.model_dump_json(exclude_none=True)))
    return stored, decoded, dict(quant_method="compressed-tensors", format=form, config_groups=groups)


def modelopt(matrix):
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    packed, scales, scale = NVFP4QTensor.quantize(matrix, 16)
    state = dict(
        weight=packed._quantized_data, weight_scale=scales, weight_scale_2=scale, input_scale=torch.ones(())
    )
    decoded = packed.dequantize(torch.float32, scale=scales, double_scale=scale, block_sizes={-1: 16})
    return state, decoded, dict(quant_method="modelopt", quant_algo="NVFP4")


def gpt_oss():
    blocks = torch.randint(256, (2, ROWS // 2, COLUMNS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    return dict(weight_blocks=blocks, weight_scales=scales), decoded, dict(quant_method="mxfp4")


def mixed_widths():
    """By their scales alone, these could as well be four bits wide."""
    stored, decoded, config = compressed(weights(), "pack-quantized", num_bits=8, strategy="channel")
    config["config_groups"]["group_1"] = dict(weights=dict(num_bits=4, strategy="channel"))
    return stored, decoded, config


def integers(bits, group, symmetric=True, form="pack-quantized", matrix=None):
    strategy = dict(strategy="group", group_size=group) if group else dict(strategy="channel")
    return compressed(
        weights() if matrix is None else matrix, form, num_bits=bits, symmetric=symmetric, **strategy
    )


def nvfp4(matrix):
    groups = dict(strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)
    return compressed(matrix, "nvfp4-pack-quantized", num_bits=4, type="float", **groups)


def fp8(**strategy):
    return compressed(weights(), "float-quantized", num_bits=8, type="float", **strategy)


def cases():
    """Each with the ggml type that it should become, and whether that keeps its codes."""
    mx = dict(type="float", strategy="group", group_size=32, scale_dtype=torch.uint8)
    yield "awq", "q4_1", True, awq(weights(rows=32), 64)
    yield "gptq", "q4_0", True, gptq(weights(64, 32), 4, 32, True)
    yield "gptq_asymmetric", "q4_1", True, gptq(weights(64, 32), 4, 32, False, positive=True)
    yield "gptq_v2", "q4_1", True, gptq(weights(64, 32), 4, -1, False, version=2, positive=True)
    yield "gptq_8bit", "q8_0", True, gptq(weights(64, 32), 8, 32, True)
    yield "gptq_8bit_asymmetric", "q8_0", False, gptq(weights(64, 32), 8, 32, False)
    yield "gptq_act_order", "q8_0", False, gptq(weights(64, 32), 4, 32, False, act_order=True)
    yield "packed", "q4_0", True, integers(4, 32)
    yield "packed_asymmetric", "q4_1", True, integers(4, 64, False)
    yield "packed_small_groups", "q8_0", False, integers(4, 16)
    yield "packed_8bit", "q8_0", True, integers(8, 64)
    yield "packed_mixed", "q8_0", True, mixed_widths()
    yield "int8", "q8_0", True, integers(8, None, form="int-quantized")
    yield "int8_asymmetric", "q8_0", False, integers(8, None, False, form="int-quantized")
    yield "mxfp4", "mxfp4", True, compressed(weights(), "mxfp4-pack-quantized", num_bits=4, **mx)
    yield "mxfp4_gpt_oss", "mxfp4", True, gpt_oss()
    yield "mxfp8", "q8_0", False, compressed(weights(), "mxfp8-quantized", num_bits=8, **mx)
    yield "nvfp4", "nvfp4", True, nvfp4(weights())
    yield "nvfp4_modelopt", "nvfp4", True, modelopt(weights())
    yield "nvfp4_narrow", "f16", False, modelopt(weights(48))
    yield "fp8_tensor", "q8_0", False, fp8(strategy="tensor")
    yield "fp8_channel", "q8_0", False, fp8(strategy="channel")
    yield "fp8_block", "q8_0", False, fp8(strategy="block", block_structure=[4, 32])


def save(tensors, folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: value.contiguous() for key, value in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def prepare():
    without_initializers("awq", "awq.utils", "awq.modules", "awq.modules.linear")
    without_initializers("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear")
    without_initializers("modelopt", "modelopt.torch", "modelopt.torch.quantization")
    without_initializers("modelopt.torch.quantization.qtensor", "modelopt.torch.quantization.backends")
    sys.modules["modelopt"].__version__ = ""
    sys.modules["awq.modules.triton.gemm"] = sys.modules["pulp"] = mock.Mock()
    torch.set_grad_enabled(False)
    torch.manual_seed(1)


def main():
    prepare()
    for name, kind, has_codes, (stored, decoded, config) in cases():
        tensors = {NAME + key: value for key, value in stored.items()} | {"decoded": decoded}
        save(tensors, HERE / name, dict(quantization_config=config, becomes=kind, has_codes=has_codes))


if __name__ == "__main__":
    main()
