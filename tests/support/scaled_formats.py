"""Writes a float checkpoint in FP8, FP4 or W8A8, with torch's types and the formats' formulas."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.architectures import edit_json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def peaks(weight, tile):
    """The largest size in each tile, and a function that spreads such an array over the weights."""
    height, width = (size or side for size, side in zip(tile, weight.shape, strict=True))
    pooled = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    rows, columns = (torch.arange(side) for side in weight.shape)
    return pooled, lambda by_tile: by_tile.float()[rows // height][:, columns // width]


def fp8(tile, part="weight_scale", shaped=lambda scales: scales, exponents=False):
    def quantize(weight):
        most, spread = peaks(weight, tile)
        scales = 2 ** (most / 448).log2().ceil() if exponents else most / 448
        codes = (weight / spread(scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = scales.to(torch.float8_e8m0fnu) if exponents else shaped(scales)
        return {"weight": codes, part: stored}, codes.float() * spread(scales)

    return quantize


def int8(tile, zero=0):
    def quantize(weight):
        most, spread = peaks(weight, tile)
        scales = (most / 100).bfloat16()
        codes = (weight / spread(scales)).round() + zero
        parts = {"weight": codes.to(torch.int8), "weight_scale": scales}
        parts |= {"weight_zero_point": torch.full(most.shape, zero).to(torch.int8)} if zero else {}
        return parts, (codes - zero) * spread(scales)

    return quantize


def e2m1(scaled):
    """Bytes of two codes, the earlier in the low nibble, and their values."""
    codes = (scaled[..., None] - E2M1).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def nvfp4(is_modelopt):
    def quantize(weight):
        most, spread = peaks(weight, (1, 16))
        factor = most.max() / 6 / 448
        scales = (most / 6 / factor).clamp(max=448).to(torch.float8_e4m3fn)
        pairs, values = e2m1(weight / spread(scales) / factor)
        if is_modelopt:
            parts = {"weight": pairs, "weight_scale_2": factor, "input_scale": torch.tensor(3.0)}
        else:
            parts = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}
            parts["input_global_scale"] = torch.tensor([3.0])
        return parts | {"weight_scale": scales}, values * spread(scales) * factor

    return quantize


def mxfp4(part):
    def quantize(weight):
        most, spread = peaks(weight, (1, 32))
        exponents = most.log2().floor() - 2
        pairs, values = e2m1(weight / spread(2**exponents))
        parts = {part: pairs, "weight_scale": (exponents + 127).to(torch.uint8)}
        return parts, values * spread(2**exponents)

    return quantize


def is_projection(module):
    return ".layers." in module and module.endswith("proj") and "router" not in module


def write_scaled(source, folder, quantizer_of, settings, side_file=None):
    """Returns the quantized folder, and a float one with the very same values.

    `quantizer_of` gives each module's quantizer, or None. The parts of a stack of experts are
    stacked too, and named as transformers names them.
    """
    quantized, twin = Path(folder) / "quantized", Path(folder) / "twin"
    stored, values = {}, {}
    for name, tensor in load_file(Path(source) / "model.safetensors").items():
        module = name.removesuffix(".weight")
        is_stack = tensor.ndim == 3 and ".experts." in name
        quantize = (tensor.ndim == 2 or is_stack) and quantizer_of(module)
        if not quantize:
            stored[name] = values[name] = tensor
        elif is_stack:
            parts, members = zip(*map(quantize, tensor), strict=True)
            values[name] = torch.stack(members)
            for part in parts[0]:
                stored[name + part.removeprefix("weight")] = torch.stack([p[part] for p in parts])
        else:
            parts, values[name] = quantize(tensor)
            stored |= {f"{module}.{part}": value for part, value in parts.items()}
    for destination, tensors in ((quantized, stored), (twin, values)):
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors"))
        copies = {name: value.contiguous().clone() for name, value in tensors.items()}
        save_file(copies, destination / "model.safetensors", {"format": "pt"})
    if side_file:
        (quantized / side_file).write_text(json.dumps(settings))
    else:
        edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, twin
