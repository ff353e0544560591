"""Writes a float checkpoint in each quantized format, one code at a time as the formats say."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support.architectures import edit_json


def packed(codes, bits, order=None):
    """Packs along the last axis, low bits first."""
    each = 32 // bits
    padded = np.pad(codes.astype(np.uint32), [(0, 0), (0, -codes.shape[1] % each)])
    words = np.zeros((len(codes), padded.shape[1] // each), np.uint32)
    for field, column in enumerate(order or range(each)):
        words |= padded[:, column::each] << (field * bits)
    return words.view(np.int32)


def rounded(weight, bits, group_size, symmetric, reordered, scale_type):
    """Codes, scales, zeros and each input's group, with the values that they stand for."""
    inputs = weight.shape[1]
    ids = np.arange(inputs) // (group_size if group_size > 0 else inputs)
    ids = np.random.default_rng(inputs).permutation(ids) if reordered else ids
    groups = [weight[:, ids == group] for group in range(ids.max() + 1)]
    low = np.stack([(-abs(g) if symmetric else g).min(1) for g in groups], 1)
    high = np.stack([(abs(g) if symmetric else g).max(1) for g in groups], 1)
    scales = ((high - low) / (2**bits - 1)).astype(scale_type)
    wide = scales.astype(np.float32)
    zeros = np.full_like(wide, 2 ** (bits - 1)) if symmetric else np.round(-low / wide)
    zeros = zeros.clip(0, 2**bits - 1)
    codes = np.clip(np.round(weight / wide[:, ids]) + zeros[:, ids], 0, 2**bits - 1)
    return codes, scales, zeros, ids.astype(np.int32), wide[:, ids] * (codes - zeros[:, ids])


def write_quantized(
    source,
    folder,
    method,
    bits=4,
    group_size=32,
    symmetric=False,
    reordered=False,
    scale_type=np.float16,
    covers=lambda module: ".layers." in module and not module.endswith(".gate"),
    **extra,
):
    """Returns the quantized folder, and a float one with the very same values."""
    quantized, twin = Path(folder) / "quantized", Path(folder) / "twin"
    stored, values = {}, {}
    for name, tensor in load_file(Path(source) / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if tensor.ndim != 2 or not covers(module):
            stored[name] = values[name] = tensor
            continue
        codes, scales, zeros, ids, values[name] = rounded(
            tensor, bits, group_size, symmetric, reordered, scale_type
        )
        if method == "gptq":
            less = 0 if extra.get("checkpoint_format") == "gptq_v2" else 1
            parts = {"qweight": packed(codes, bits).T, "scales": scales.T, "g_idx": ids}
            parts["qzeros"] = packed((zeros.T - less) % 2**bits, bits)
        elif method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": packed(codes.T, 4, order), "qzeros": packed(zeros.T, 4, order)}
            parts["scales"] = scales.T
        else:
            parts = {"weight_packed": packed(codes, bits), "weight_scale": scales}
            parts |= {} if symmetric else {"weight_zero_point": packed(zeros.T, bits).T}
            parts |= {"weight_g_idx": ids} if reordered else {}
        stored |= {f"{module}.{part}": value for part, value in parts.items()}

    for destination, tensors in ((quantized, stored), (twin, values)):
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors"))
        contiguous = {name: np.ascontiguousarray(value) for name, value in tensors.items()}
        save_file(contiguous, destination / "model.safetensors", {"format": "pt"})

    config = {"bits": bits, "group_size": group_size}
    if method == "gptq":
        config |= {"sym": symmetric, "desc_act": reordered}
    elif method == "compressed-tensors":
        weights = {"num_bits": bits, "symmetric": symmetric, "type": "int"}
        weights |= {"group_size": group_size, "actorder": "group" if reordered else None}
        config = {"format": "pack-quantized", "ignore": ["lm_head", "re:.*gate$"]}
        config["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    edit_json(
        quantized / "config.json", quantization_config={"quant_method": method} | config | extra
    )
    return quantized, twin
