"""Command lines as the users of vLLM and llama.cpp write them."""

import shlex

import pytest

from forerun import ForerunError
from forerun.cli import chat, serve
from forerun.cli.flags import config_from
from forerun.cli.parser import Parser
from forerun.config.spellings import engine_config


def parse(line):
    parser = Parser(prog="forerun")
    commands = parser.add_subparsers()
    serve.register(commands)
    chat.register(commands)
    return parser.parse_args(shlex.split(line))


def served(flags):
    args = parse(f"serve M {flags}")
    serve.server_options_from(args)
    return config_from(args, serve.idle_server_options(args))


NGRAM = {"speculative_model": "[ngram]", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--max-model-len 8k", {"max_model_len": 8000}),
        ("--max_model_len=8K", {"max_model_len": 8192}),
        ("--max-model-len 32.3k", {"max_model_len": 32300}),
        ("--max-model-len auto", {}),
        ("--enable-reasoning --reasoning-parser deepseek_r1 --quantization moe_wna16", {}),
        ("--guided-decoding-disable-any-whitespace --guided-decoding-disable-fallback", {}),
        ("--multi-step-stream-outputs --tokenizer-pool-size 4", {}),
        ("--task embedding", {"task": "embed"}),
        ("--max-model-len -1 --seed -1", {}),
        ("--max-num-batched-tokens 2K", {"max_num_batched_tokens": 2048}),
        ("--kv-cache-memory-bytes 1.5g", {"kv_cache_memory_bytes": 1_500_000_000}),
        ("--speculative-config.method ngram --speculative_config.num_speculative_tokens=3", NGRAM),
        ("""-sc.num-speculative-tokens 3 -sc '{"method": "ngram"}'""", NGRAM),
        ("-sc.model [ngram] --spec-tokens 3", NGRAM),
        (
            "--hf-overrides.a.b 1.5 --hf-overrides.a.c False",
            {"hf_overrides": {"a": {"b": 1.5, "c": False}}},
        ),
        ("--hf-overrides.a+ x,y --hf-overrides.a+ z", {"hf_overrides": {"a": ["x", "y", "z"]}}),
        (
            "--runner pooling --pooler-config.pooling_type MEAN",
            {"task": "embed", "pooling": "mean"},
        ),
        ("--convert embed --task auto", {"task": "embed"}),
        ("--kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "fp8"}),
        ("-q auto_awq -tp=2", {"quantization": "awq", "tensor_parallel_size": 2}),
        ("--enable-prefix-caching False", {"enable_prefix_caching": False}),
        ("--no-enable-prefix-caching=false", {}),
    ],
)
def test_spellings(flags, meant):
    assert served(flags) == engine_config({"model": "M", **meant})


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--async-scheduling -ep", "async_scheduling enable_expert_parallel"),
        ("-O3 -cc.pass_config.fuse_norm=true", "optimization_level compilation_config"),
        ("-O 0 --attention-backend FLASHINFER", "optimization_level attention_backend"),
        (
            "--limit-mm-per-prompt.video 0 --language-model-only",
            "limit_mm_per_prompt language_model_only",
        ),
        ("--cudagraph-capture-sizes 1 2 4 -pp 1", "cudagraph_capture_sizes pipeline_parallel_size"),
        ("--no-enable-flashinfer-autotune", "enable_flashinfer_autotune"),
        ("--structured-outputs-config.backend xgrammar", "structured_outputs_config.backend"),
        ("-sc.attention_backend FLASH_ATTN", "speculative_config.attention_backend"),
        (
            "--enable-prompt-tokens-details --swap-space 16",
            "enable_prompt_tokens_details swap_space",
        ),
    ],
)
def test_idle_flags_are_named_and_change_nothing(flags, names):
    config = served(flags)
    assert config == served("")
    assert sorted(config.idle_options) == sorted(names.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-sleep-mode", "enable_sleep_mode=True is not supported"),
        ("--kv-transfer-config.kv_role kv_both", "kv_transfer_config=.* is not supported"),
        ("--nnodes 2", "nnodes=2 is not supported.*ray"),
        ("--hf-token hf_secret", "^hf_token is not supported.*HF_TOKEN"),
        ("--logprobs-mode raw_logits", "logprobs_mode='raw_logits' is not supported"),
        ("--runner pooling --pooler-config.use_activation false", "pooler_config.use_activation"),
        ("--runner pooling --pooler-config.pooling_type CLS", "pooling must be one of last, mean"),
        ("-sc.rejection_sample_method synthetic", "rejection_sample_method='synthetic'"),
        ("--runner generate --convert embed", "task is given twice"),
        ("--max-model-len 1.5K", "max_model_len must be auto, or a size"),
        ("--max-num-batched-tokens auto", "max_num_batched_tokens must be a size"),
        ("--hf-overrides.eos_token_id 2", "cannot change eos_token_id"),
        ("--kv-cache-dtype q8_0", "kv_cache_dtype must be one of"),
    ],
)
def test_refusals_name_the_option(flags, message):
    with pytest.raises(ForerunError, match=message):
        served(flags)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("chat M -t 3", "forerun's is '--threads'"),
        ("chat M --temp 0.5", "forerun's is '--temperature'"),
        ("chat M -n 128", "forerun's is '--max-tokens'"),
        ("serve M --ctx-size 4096", "forerun's is '--max-model-len'"),
        ("serve M -c 4096", "forerun's is '--max-model-len'"),
        ("serve M --model-draft D", "forerun's is '--speculative-model'"),
        ("serve M --temp 0.5", "no equivalent"),
        ("serve M --flash-attn", "no equivalent"),
        ("serve M -d 2", "'-d'; remove it"),
        ("serve M -tp2", "'-tp2'; remove it"),
        ("serve M -qint8", "'-qint8'; remove it"),
        ("serve M --colour-depth 2", "remove it"),
        ("serve M --tensor-parallel 2", "did you mean '--tensor-parallel-size'"),
        ("serve M --port.x 2", "no flag '--port.x'"),
        ("serve M -sc.method", "expected one argument"),
        ("serve M -sc [] -sc.method ngram", "must be a JSON object"),
    ],
)
def test_unknown_flags(line, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert advice in capsys.readouterr().err


def test_values_that_look_like_flags():
    args = parse("chat M --prediction '-q is for quiet' --stop=-x --top-k -1")
    assert (args.prediction, args.stop, args.top_k) == ("-q is for quiet", ["-x"], -1)


def test_a_yaml_file_takes_the_same_options(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "max-model-len: 8K\nasync-scheduling: true\nkv-cache-dtype: fp8\nswap-space: 4\n"
        "compilation-config:\n  cudagraph_mode: FULL\ncudagraph-capture-sizes: [1, 2]\n"
        "override-generation-config: '{\"top_k\": 5}'\n"
    )
    config = served(f"--config {tmp_path}/c.yaml")
    assert config == served(
        "--max-model-len 8192 --kv-cache-dtype fp8 --override-generation-config.top_k 5"
    )
    assert len(config.idle_options) == 4
    assert served(f"--config {tmp_path}/c.yaml --max-model-len auto").max_model_len is None


def test_a_dotted_flag_adds_to_a_files_mapping_and_json_replaces_it(tmp_path):
    (tmp_path / "c.yaml").write_text("speculative-config:\n  method: ngram\n")
    file = f"--config {tmp_path}/c.yaml"
    assert served(f"{file} -sc.num_speculative_tokens 3") == engine_config({"model": "M", **NGRAM})
    assert served(f"""{file} -sc '{{"model": "D"}}'""").speculative_model == "D"
