"""Writes a tiny model as GGUF, with the gguf package's own names and quantizers."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import transformers
from safetensors.numpy import load_file

from support.models import CHAT_TEMPLATE

ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def add_settings(writer, config):
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    ropes = config.rope_parameters
    rope = ropes.get("full_attention", ropes)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    optional = {
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)
    return head_dim


def add_tokenizer(writer, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(tokens) - 2)
    )
    writer.add_token_merges([" ".join(merge) for merge in model["merges"]])
    writer.add_eos_token_id(0)
    writer.add_chat_template(CHAT_TEMPLATE)


def stacked_experts(tensors):
    groups = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        groups.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(tensors[name])
    return {
        name: np.stack(group) if "experts" in name else group[0] for name, group in groups.items()
    }


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, path, kind="F32", amend=lambda writer: None, **options) -> str:
    """`kind` is the type of all matrices, or a function from a tensor's new name to its type."""
    folder, kind_of = Path(folder), kind if callable(kind) else lambda name: kind
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    head_dim = add_settings(writer, config)
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    for name, tensor in stacked_experts(load_file(folder / "model.safetensors")).items():
        if architecture == "llama" and re.search("[qk]_proj", name):
            tensor = (
                tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:])
                .swapaxes(1, 2)
                .reshape(tensor.shape)
            )
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.ndim == 1:
            writer.add_tensor(new_name, tensor)
        else:
            own = gguf.GGMLQuantizationType[kind_of(new_name)]
            writer.add_tensor(new_name, gguf.quantize(tensor, own), raw_dtype=own)
    amend(writer)
    finish(writer)
    return str(path)


def requantized(source, path, kind) -> str:
    """A copy of a GGUF file, in which each matrix whose rows are whole blocks is of this kind."""
    reader, kind = gguf.GGUFReader(source), gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        fits = tensor.tensor_type.name != "F32" and values.shape[-1] % 32 == 0
        own = kind if fits else gguf.GGMLQuantizationType.F32
        writer.add_tensor(tensor.name, gguf.quantize(values, own), raw_dtype=own)
    finish(writer)
    return str(path)
