"""Judges the config keys and the tensors that a model has not read, so that none goes unnoticed.

transformers is the reference, and it ignores what its class for the model does not read. So such a
key or tensor is ignored here too, and named in a warning unless it is known as bookkeeping. It is
refused where transformers' class cannot be what the model was trained with.
"""

import re
from collections.abc import Collection
from typing import Any

from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.model import ModelConfig
from forerun.utils.log import logger

# Keys that cannot change a forward pass over text at inference.
_BOOKKEEPING = re.compile(
    r"""
    # What the model is, and what wrote it.
      model_type | architectures | auto_map | custom_pipelines | (torch_)?dtype | .*_version
    | (.*_)?name(_or_path)? | (.*_)?path | license | unsloth_.* | is_llama_config | tokenizer_.*
    | transformers\.js_config | (neuron|onnx|openvino)(_config)? | exported_with | .*_notice
    # Training.
    | .*(dropout|pdrop|layerdrop) | initializer_(range|factor) | init_std | pretraining_tp
    | gradient_checkpointing | router_(aux_loss_coef|z_loss_coef|jitter_noise)
    # What a call returns, and which kernels it uses.
    | use_cache | cache_implementation | return_dict(_in_generate)?
    | output_(attentions|hidden_states|past|router_logits|scores) | chunk_size_feed_forward
    | (attn|experts)_implementation | use_flash_att(n|ention)(_?2)? | reorder_and_upcast_attn
    | torchscript | use_bfloat16 | tf_legacy_loss | is_decoder | tie_encoder_decoder | [fb][pf]16
    # Special tokens, and lengths that only describe the training.
    | .*_token_(id|index) | n_special | n_ctx | (max_)?seq(uence)?_len(gth)? | (model_)?max_length
    | max_model_len
    # The defaults of transformers' `generate`, which older versions saved here.
    | do_sample | temperature | top_[kp] | typical_p | min_length | max_new_tokens | early_stopping
    | num_(beams|beam_groups|return_sequences) | .*_penalty | .*no_repeat_ngram_size | prefix
    | bad_words_ids | (begin_)?suppress_tokens | remove_invalid_values | task_specific_params
    # Layers that predict further tokens, which only a drafter runs.
    | mtp(_.*)? | num_mtp_layers | num_nextn_predict_layers | pard_token | spd_type
    # Classifiers' heads.
    | id2label | label2id | num_labels | problem_type | finetuning_task | summary_.*
    # The checkpoint's reader checks these.
    | (quantization|compression)_config | medusa_num_(heads|layers)
    """,
    re.VERBOSE,
)

# Keys by which other families, or edited copies of ours, change the maths. Each is followed by the
# values at which it does nothing.
_FOREIGN_KEYS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("alibi", "add_cross_attention", "is_encoder_decoder"), (False,)),
    **dict.fromkeys(("use_bidirectional_attention", "parallel_attn"), (False,)),
    **dict.fromkeys(("qk_layernorm", "use_qk_norm", "rope_interleaved"), (False,)),
    **dict.fromkeys(("use_mrope", "qkv_bias", "lm_head_bias"), (False,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), (1,)),
    **dict.fromkeys(("logit_scale", "logits_scaling", "scale_emb"), (1,)),
    **dict.fromkeys(("interpolate_factor", "full_attn_mod"), (1,)),
    **dict.fromkeys(("attention_multiplier", "attention_chunk_size", "clip_qkv"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "per_layer_config", "pruned_heads"), ({},)),
    "dflash_config": (),
    "shared_expert_intermediate_size": (0,),
    "no_rope_layers": ([],),
    "is_causal": (True,),
}

# The words of which the names of a network's settings are made.
_MATHS_WORD = re.compile(
    r"(^|_)(scal(e|ar|ing)|multiplier|factor|ratio|alpha|eps(ilon)?|\w*norm|bias|rope|rotary|nope"
    r"|attn|attention|window|logits?|\w*cap(ping)?|clip|clamp|act(ivation)?|gate[ds]?|experts?|moe"
    r"|router|residual|mlp|ffn|qk|qkv|kv|embed(dings?)?|sinks?|causal|parallel|loops?)(_|$)"
)
_LAYER = re.compile(r".*?\.\d+\.")
_MOST_TENSORS_NAMED = 5


def check_unread_keys(config: ModelConfig, also_harmless: Collection[str] = ()) -> None:
    """Refuses or names the keys that building the model has not read."""
    doubtful = []
    for path, value in config.unread().items():
        key = str(path[-1])
        if key in _FOREIGN_KEYS:
            if value not in _FOREIGN_KEYS[key]:
                raise config.not_implemented(".".join(path), value)
        elif not _BOOKKEEPING.fullmatch(key) and key not in also_harmless:
            if value and _MATHS_WORD.search(key) and brings_own_code(config):
                raise ModelError(
                    f"{config.name} sets {key[:80]} to {str(value)[:80]} for modelling code of "
                    "its own (auto_map), which is never run here; use a model without it. To run "
                    "it without that code anyway, set auto_map to null in hf_overrides."
                )
            doubtful.append(path)
    config.warn_of(doubtful)


def check_unread_tensors(
    name: str, weights: WeightReader, unread: list[str], is_strict: bool
) -> None:
    """Refuses or names tensors that the model has not read.

    `is_strict` is for models whose reference code would use such a tensor. Those in a layer or
    module that runs are then refused. The others belong to something else, such as a value head.
    """
    used = {matrix.name for matrix in weights.matrices}
    running = {match[0] for module in used if (match := _LAYER.match(module))}
    places = (*running, *(f"{table.name}." for table in weights.tables))
    if is_strict and (inside := [tensor for tensor in unread if tensor.startswith(places)]):
        raise ModelError(
            f"{name} holds {inside[0][:120]}, which would change its results and is not "
            "implemented; use a model without it."
        )
    if unread:
        logger.warning(
            "%s holds %d tensors that its config does not call for, such as %s. They are ignored.",
            name,
            len(unread),
            ", ".join(
                sorted(unread, key=lambda tensor: not tensor.startswith(places))[
                    :_MOST_TENSORS_NAMED
                ]
            ),
        )


def brings_own_code(config: ModelConfig) -> bool:
    """Whether the repository has a model class of its own, which transformers can run."""
    classes: Any = config.values.get("auto_map")
    return isinstance(classes, dict) and bool({"AutoModel", "AutoModelForCausalLM"} & set(classes))
