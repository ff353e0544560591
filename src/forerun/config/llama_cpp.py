"""llama.cpp's options, for the error that answers one of them. None is accepted."""

# Our option, and llama.cpp's spellings of it. The last line's have no equivalent.
_SPELLINGS = {
    "model": "m hf hfr hf_repo model_path",
    "threads": "t n_threads threads_batch tb",
    "max_model_len": "c ctx_size n_ctx",
    "max_num_batched_tokens": "b ub batch_size ubatch_size n_batch",
    "max_num_seqs": "np parallel",
    "kv_cache_dtype": "ctk ctv cache_type_k cache_type_v",
    "device": "ngl mg dev gpu_layers n_gpu_layers main_gpu",
    "tensor_parallel_size": "sm ts split_mode tensor_split",
    "rope_scaling": "rope_scale rope_freq_scale yarn_orig_ctx",
    "hf_overrides": "override_kv rope_freq_base",
    "task": "embedding embeddings",
    "speculative_model": "md hfd hfrd model_draft hf_repo_draft spec_draft_model spec_type",
    "num_speculative_tokens": "draft draft_n draft_max spec_draft_n_max",
    "prompt": "p",
    "system": "sys system_prompt",
    "max_tokens": "n predict n_predict",
    "temperature": "temp",
    "repetition_penalty": "repeat_penalty",
    "seed": "s",
    "stop": "r reverse_prompt",
    "logit_bias": "l",
    "structured_outputs": "j grammar grammar_file json_schema json_schema_file",
    "served_model_name": "a alias",
    "chat_template": "chat_template_file",
    "default_chat_template_kwargs": "chat_template_kwargs",
    "reasoning_parser": "reasoning_format",
    "ssl_certfile": "ssl_cert_file",
    "ssl_keyfile": "ssl_key_file",
    "": """fa flash_attn jinja mlock no_mmap numa cb cont_batching keep context_shift cache_reuse
        lora mmproj ot override_tensor cpu_moe n_cpu_moe ngld gpu_layers_draft n_gpu_layers_draft cd
        ctx_size_draft draft_min draft_p_min repeat_last_n typical typical_p mirostat mirostat_lr
        mirostat_ent dry_multiplier xtc_probability top_nsigma samplers metrics slots no_webui i
        interactive cnv conversation color f file api_key_file""",
}

EQUIVALENTS = {theirs: ours for ours, names in _SPELLINGS.items() for theirs in names.split()}
