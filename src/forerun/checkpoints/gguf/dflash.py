"""GGUF files of DFlash, DFlash2 and DSpark drafters, from llama.cpp and from ik_llama.cpp."""

from typing import Any, ClassVar

from forerun.checkpoints.gguf.header import GgufModel, GgufTensor
from forerun.checkpoints.gguf.settings import rotary_scaling
from forerun.checkpoints.gguf.translation import NamedTensors, Translation
from forerun.checkpoints.stored import StoredTensor

_ARCHITECTURES = ("dflash", "dflash-draft")


class DFlashTranslation(Translation):
    """A block drafter's GGUF file, under the config keys and tensor names of DFlash's authors."""

    keys: ClassVar[dict[str, str]] = {
        **Translation.keys,
        **{key: key for key in ("block_size", "conv_kernel_size", "conv_group_size")},
        **{key: key for key in ("selector_rank", "selector_top_k", "sample_from_anchor")},
        **{f"dflash.{key}": key for key in ("block_size", "mask_token_id", "target_layer_ids")},
        "attention.causal": "is_causal",
        "embedding_scale": "input_embedding_scale",
        "logit_scale": "output_multiplier",
        "hidden_activation": "hidden_act",
    }
    outer_names: ClassVar[dict[str, str]] = {
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        "output": "lm_head",
        **dict.fromkeys(("fc", "dflash_fc"), "fc"),
        **dict.fromkeys(("enc.output_norm", "dflash_hidden_norm"), "hidden_norm"),
        "markov_w1": "markov_head.markov_w1",
        "markov_w2": "markov_head.markov_w2",
        "conf_proj": "confidence_head.proj",
        "selector_predecessor": "candidate_selector.predecessor_codebook",
        "selector_successor": "candidate_selector.successor_codebook",
        "selector_hidden": "candidate_selector.hidden_projection",
    }
    layer_prefix = "layers."
    layer_names: ClassVar[dict[str, str]] = {
        **Translation.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
    }

    def read_config(self) -> dict[str, Any]:
        own = self.own
        # The tensors show the first two. In a text every section of a rotation turns alike.
        own.ignore("has_confidence_head", "dflash.n_target_features", "rope.dimension_sections")
        config = {
            "num_hidden_layers": self.layers,
            "rope_theta": own.number("rope.freq_base", 10000.0),
            "mask_token_id": self.model.metadata.raw("tokenizer.ggml.mask_token_id"),
            "attention_bias": self.has("attn_output.bias"),
            "is_causal": False,  # llama.cpp's default, for sliding layers too
        }
        config |= {name: own.raw(key) for key, name in self.keys.items() if key in own.values}
        if inputs := own.items("target_layers", int):
            config["target_layer_ids"] = [layer - 1 for layer in inputs]
        if pattern := own.items("attention.sliding_window_pattern", bool):
            config["layer_types"] = [f"{'sliding' if on else 'full'}_attention" for on in pattern]
        return config | self.read_heads() | rotary_scaling(self.model, own)

    def translate(self, name: str, tensor: GgufTensor) -> NamedTensors:
        if name == "d2t" and tensor.type.name in ("I32", "I64"):  # here it holds ids, not offsets
            dtype = f"int{tensor.type.name[1:]}"
            ids = StoredTensor(tensor.shape, dtype, lambda: tensor.read_bytes().view(dtype))
            yield "token_map", ids
        else:
            yield from super().translate(name, tensor)


def translate_dflash(model: GgufModel) -> tuple[dict[str, Any], dict[str, StoredTensor]] | None:
    """The config and tensors of a block drafter, or None if the file holds something else."""
    architecture = model.metadata.values.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        return None
    translation = DFlashTranslation(model, architecture)
    return translation.config, translation.tensors()
