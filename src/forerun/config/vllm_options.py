"""The options of vLLM 0.36, and of earlier versions, that have no counterpart in forerun.

Those that work are in `EngineConfig`, or are translated in `spellings.py`.
"""

from forerun.config.foreign import ForeignOptions

_OFF, _NO_TEXT, _NO_ITEMS, _NO_KEYS = (False,), ("",), ([],), ({},)  # type: ignore[var-annotated]

_KERNELS = ForeignOptions(
    switches="""allow_deprecated_quantization calculate_kv_scales disable_cascade_attn
        enable_cumem_allocator enable_flashinfer_autotune enable_mamba_cache_stochastic_rounding
        guided_decoding_disable_any_whitespace guided_decoding_disable_fallback
        kv_sharing_fast_prefill monokernel use_fp64_gumbel use_replayssm""",
    values="""attention_backend gdn_prefill_backend guided_decoding_backend kda_decode_backend
        kda_prefill_backend linear_backend mamba_backend mamba_cache_philox_rounds
        mamba_prefill_backend mamba_ssu_algorithm max_cudagraph_capture_size max_seq_len_to_capture
        moe_backend optimization_level performance_mode replayssm_buffer_len
        sparse_indexer_topk_backend""",
    lists="cuda_graph_sizes cudagraph_capture_sizes",
    mappings="""additional_config attention_config compilation_config engram_config ir_op_priority
        kernel_config mamba_config""",
    only_at={"model_impl": ("auto", "vllm", "transformers")},
)

_SCHEDULING_AND_CACHE = ForeignOptions(
    switches="""async_scheduling disable_async_output_proc disable_hybrid_kv_cache_manager
        enable_chunked_prefill enable_extensible_kv_cache enable_mamba_shared_prefix_checkpoint
        enable_prefill_hold long_prefill_token_threshold_adaptive multi_step_stream_outputs
        scheduler_reserve_full_isl swa_bounded_replay use_v2_block_manager""",
    values="""async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
        kv_offloading_backend long_prefill_token_threshold mamba_block_size mamba_cache_dtype
        mamba_cache_mode mamba_ssm_cache_dtype max_async_kv_loads_per_step
        max_long_partial_prefills max_num_active_seqs max_num_inflight_kv_loads
        max_num_partial_prefills max_num_scheduled_tokens num_lookahead_slots num_scheduler_steps
        pp_microbatch_min_tokens preemption_mode prefill_hold_max_wait prefill_hold_ttft_weight
        prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo
        prefix_match_unit scheduler_delay_factor stream_interval swap_space watermark""",
    lists="kv_cache_dtype_skip_layers",
    only_at={
        "scheduling_policy": ("fcfs",),
        "scheduler_cls": _NO_TEXT,
        "max_num_queued_reqs": (),
        "max_num_queued_tokens": (),
        "kv_offloading_size": (0.0,),
        "kv_transfer_config": _NO_KEYS,
        "kv_events_config": _NO_KEYS,
    },
    remedies=dict.fromkeys(
        ("max_num_queued_reqs", "max_num_queued_tokens"), "the server's limit is --max-queued"
    ),
)

_LOADING = ForeignOptions(
    switches="""release_weight_page_cache shuffle_safetensors_files skip_tokenizer_init
        trust_remote_code use_tqdm_on_load""",
    values="""code_revision max_parallel_loading_workers offload_backend offload_num_in_group
        offload_prefetch_step pt_load_map_location safetensors_load_strategy
        safetensors_prefetch_block_size safetensors_prefetch_num_threads tokenizer_pool_size
        tokenizer_pool_type""",
    lists="cpu_offload_params ignore_patterns offload_params",
    mappings="model_loader_extra_config",
    only_at={
        # These read the same weights, from other files or by other means.
        "load_format": (
            *("auto", "hf", "safetensors", "pt", "gguf", "mistral"),
            *("fastsafetensors", "instanttensor", "runai_streamer"),
        ),
        "config_format": ("auto", "hf", "mistral"),
        "tokenizer_mode": ("auto", "hf", "slow"),
        "hf_token": ("", True),
        "hf_config_path": _NO_TEXT,
        "model_weights": _NO_TEXT,
        "model_class_overrides": _NO_KEYS,
        "model_share_config": _NO_KEYS,
        "quantization_config": _NO_KEYS,
        "cpu_offload_gb": (0.0,),
        "offload_group_size": (0,),
    },
    remedies={
        "hf_token": "set the variable HF_TOKEN",
        "hf_config_path": "give the changes as hf_overrides",
        "tokenizer_mode": "leave it out, and the model's tokenizer.json and chat template are used",
        "quantization_config": "quantization takes int8 or int4",
    },
)

_PARALLELISM = ForeignOptions(
    switches="""dcp_q_replicate disable_custom_all_reduce disable_nccl_for_dp_synchronization
        enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter enable_eplb
        enable_expert_parallel enable_hc_sp numa_bind""",
    values="""all2all_backend all2all_timeout_seconds cp_kv_cache_interleave_size
        cpu_distributed_timeout_seconds data_parallel_address data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port
        data_parallel_size_local dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        dcp_comm_backend dcp_kv_cache_interleave_size decode_context_parallel_size dp_sync_interval
        elastic_ep_max_dp_size expert_placement_strategy master_addr master_port ubatch_size""",
    lists="numa_bind_cpus numa_bind_nodes",
    mappings="eplb_config fault_tolerance_config",
    only_at={
        "pipeline_parallel_size": (1,),
        "prefill_context_parallel_size": (1,),
        "nnodes": (1,),
        "node_rank": (0,),
        "device_ids": _NO_ITEMS,
        "data_parallel_rank": (),
        "data_parallel_start_rank": (0,),
        "data_parallel_hybrid_lb": _OFF,
        "data_parallel_external_lb": _OFF,
        "data_parallel_multi_port_external_lb": _OFF,
        "enable_elastic_ep": _OFF,
        "enable_fault_tolerance": _OFF,
        "worker_cls": ("auto",),
        "worker_extension_cls": _NO_TEXT,
    },
    remedies={
        "nnodes": "several machines are reached with distributed_executor_backend ray",
        "device_ids": "name a device, such as cuda:1, or set CUDA_VISIBLE_DEVICES",
    },
)

# A request with an image or a sound is refused, so there is nothing for these to limit or tune.
_MULTIMODAL = ForeignOptions(
    switches="""disable_chunked_mm_input disable_mm_preprocessor_cache enable_mm_processor_stats
        enable_shm_tensor_arena interleave_mm_strings language_model_only mm_device_do_normalize
        mm_encoder_fp8_scale_save_every_wrap skip_mm_profiling""",
    values="""allowed_local_media_path encoder_cache_size mm_encoder_attn_backend
        mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc renderer_num_workers video_pruning_method
        video_pruning_rate""",
    lists="allowed_media_domains",
    mappings="ec_manager_config limit_mm_per_prompt media_io_kwargs mm_processor_kwargs",
    only_at={
        "enable_mm_embeds": _OFF,
        "mm_encoder_only": _OFF,
        "ec_events_config": _NO_KEYS,
        "ec_transfer_config": _NO_KEYS,
    },
)

# The switch of each feature is refused. Without it, the feature's other options do nothing.
# Those of LoRA size the slots that vLLM sets aside, and here each adapter takes what it needs.
_FEATURES = ForeignOptions(
    switches="""enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        enable_nccl_comm_suspend enable_tower_connector_lora fully_sharded_loras
        sleep_mode_offload_cudagraph specialize_active_lora""",
    values="""lora_dtype lora_extra_vocab_size lora_split_k_reduction max_expert_lora_rank
        max_lora_cls_labels max_lora_rank max_loras sleep_mode_backend""",
    lists="sleep_preserve_parameter_names",
    only_at={
        "default_mm_loras": _NO_KEYS,
        "enable_prompt_adapter": _OFF,
        "enable_prompt_embeds": _OFF,
        "enable_sleep_mode": _OFF,
        "checkpoint_prepare_on_startup": _OFF,
        "weight_transfer_config": _NO_KEYS,
        "disable_sliding_window": _OFF,
        "use_beam_search": _OFF,
        "logprobs_mode": ("raw_logprobs",),
        "logits_processors": _NO_ITEMS,
        "masked_token_ids": _NO_ITEMS,
        "watermark_config": _NO_KEYS,
        "diffusion_config": _NO_KEYS,
        "reasoning_config": _NO_KEYS,
        "reasoning_parser_plugin": _NO_TEXT,
        "io_processor_plugin": _NO_TEXT,
        "aux_output_config": _NO_KEYS,
        "enable_return_routed_experts": _OFF,
        "enable_trace_replay": _OFF,
        "return_sampling_mask": _OFF,
        "tokens_only": _OFF,
    },
    remedies={"masked_token_ids": "give each request a logit_bias"},
)

_OBSERVABILITY = ForeignOptions(
    switches="""aggregate_engine_logging cudagraph_metrics enable_layerwise_nvtx_tracing
        enable_logging_iteration_details enable_mfu_metrics fail_on_environ_validation
        jit_monitor_verbose kv_cache_metrics""",
    values="jit_monitor_mode kv_cache_metrics_sample show_hidden_metrics_for_version",
    mappings="watchdog_config",
    only_at={
        "otlp_traces_endpoint": _NO_TEXT,
        "collect_detailed_traces": _NO_ITEMS,
        "custom_histogram_buckets": _NO_KEYS,
        "logging_config": _NO_KEYS,
        "profiler_config": _NO_KEYS,
        "ray_workers_use_nsight": _OFF,
    },
    remedies={"logging_config": "give log_level, or configure Python's logger named forerun"},
)

# vLLM's engine takes these too. `forerun serve` has flags of its own for them.
SERVER_SIDE = ForeignOptions(
    switches="disable_log_requests enable_log_requests enable_reasoning",
    values="per_request_spec_decode_metrics reasoning_parser shutdown_timeout",
    lists="served_model_name",
)

_SPECULATION = ForeignOptions(
    switches="disable_logprobs_during_spec_decoding speculative_disable_mqa_scorer"
)

ENGINE = (
    _KERNELS,
    _SCHEDULING_AND_CACHE,
    _LOADING,
    _PARALLELISM,
    _MULTIMODAL,
    _FEATURES,
    _OBSERVABILITY,
    _SPECULATION,
    SERVER_SIDE,
)

# How drafts are made changes no token here, so nearly all of that is idle.
SPECULATIVE_CONFIG = ForeignOptions(
    values="""attention_backend code_revision disable_logprobs disable_mqa_scorer
        disable_padded_drafter_batch draft_decode_context_parallel_size draft_enable_eplb
        draft_lm_head_quantization draft_load_config draft_sample_method draft_temperature_scale
        dspark_draft_topk enable_adaptive_verification enforce_eager fly_entropy_threshold
        fly_entropy_top_k fly_window_size index_share_for_mtp_iteration kv_cache_dtype moe_backend
        num_speculative_tokens_per_batch_size speculative_token_tree
        suffix_decoding_corpus_tokens suffix_decoding_max_cached_requests
        suffix_decoding_max_spec_factor suffix_decoding_min_token_prob use_local_argmax_reduction
        xpress_topc""",
    only_at={
        "rejection_sample_method": ("standard", "strict", "probabilistic", "block"),  # all lossless
        "synthetic_acceptance_length": (),
        "synthetic_acceptance_rates": (),
        "subfolder": (),
        "speculator_options": _NO_KEYS,
        "tensor_parallel_size": (),
        "use_heterogeneous_vocab": _OFF,
        "prefill_context_kv_only": _OFF,
        "prefill_skip_draft_verification": _OFF,
    },
    remedies={
        "subfolder": "download the drafter's folder, and name it as `model`",
        "tensor_parallel_size": "the key is draft_tensor_parallel_size",
    },
)

POOLER_CONFIG = ForeignOptions(
    values="enable_flash_late_interaction",
    only_at={
        "task": ("embed",),
        "use_activation": (True,),
        "normalize": (True,),
        "enable_chunked_processing": _OFF,
        **dict.fromkeys(("dimensions", "max_embed_len", "tok_pooling_type", "step_tag_id"), ()),
        **dict.fromkeys(("logit_mean", "logit_sigma", "returned_token_ids"), ()),
    },
    remedies={"dimensions": "give it in each request"},
)

STRUCTURED_OUTPUTS_CONFIG = ForeignOptions(
    values="backend disable_fallback",
    only_at={
        "disable_any_whitespace": (True,),
        "disable_additional_properties": _OFF,
        "enable_in_reasoning": _OFF,
        "reasoning_parser": _NO_TEXT,
        "reasoning_parser_plugin": _NO_TEXT,
    },
    remedies={
        "disable_any_whitespace": "give it in each request's structured_outputs",
        "reasoning_parser": "the flag is --reasoning-parser",
    },
)
