"""What scripts that were written for vLLM import and call."""

import argparse
import asyncio
import dataclasses
import importlib
import subprocess
import sys

import pytest

import forerun
from forerun import LLM, AsyncLLM, EngineArgs, ForerunError, LLMEngine, TextPrompt, TokensPrompt
from forerun.engine.arg_utils import AsyncEngineArgs
from forerun.entrypoints.module_paths import MODULES
from forerun.sampling_params import RequestOutputKind, SamplingParams
from forerun.utils.argparse_utils import FlexibleArgumentParser
from forerun.v1.metrics.reader import Counter, Vector
from support.runs import answer, drafted, greedy, plain


def test_every_path_imports_in_a_fresh_process():
    lines = [
        f"from forerun.{path} import {', '.join(names.split())}" for path, names in MODULES.items()
    ]
    subprocess.run([sys.executable, "-c", "\n".join(reversed(lines))], check=True)
    assert importlib.import_module("forerun.v1.engine.async_llm").AsyncLLM is AsyncLLM
    assert all(getattr(forerun, name) for name in forerun.__all__)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("forerun.v1.worker")
    with pytest.raises(ImportError):
        from forerun.inputs import EmbedsPrompt  # noqa: F401


@pytest.mark.parametrize("kind", [FlexibleArgumentParser, argparse.ArgumentParser])
def test_engine_args_from_a_scripts_command_line(tiny, kind):
    parser = EngineArgs.add_cli_args(kind())
    parser.set_defaults(model=tiny)
    parser.add_argument("--backend")
    args = parser.parse_args(["--max-model-len", "12", "--backend", "the script's own"])
    engine_args = EngineArgs.from_cli_args(args)
    assert engine_args == EngineArgs(tiny, max_model_len="12")
    assert dataclasses.replace(engine_args, seed=3).seed == 3
    del args.backend
    for options in (vars(args), dataclasses.asdict(engine_args)):
        output = answer(LLM(**options), TokensPrompt(prompt_token_ids=[5, 6]), greedy())
        assert len(output.token_ids) == 10


def test_a_scripts_parser_leaves_unknown_flags_to_the_script():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args, rest = parser.parse_known_args(["-t", "3", "--max_num_seqs", "4", "--mine"])
    assert (args.tensor_parallel_size, args.max_num_seqs, rest) == (1, 4, ["-t", "3", "--mine"])
    with pytest.raises(ForerunError, match="did you mean 'max_num_seqs'"):
        EngineArgs(max_num_seq=4)


def test_metrics_agree_with_the_outputs(tiny, near):
    llm = drafted(tiny, near, 3)
    outputs = llm.generate([TextPrompt(prompt="red"), "blue"], greedy(), lora_request=None)
    own = [output.outputs[0].spec_decode_metrics for output in outputs]
    metrics = {metric.name.removeprefix("vllm:"): metric for metric in llm.get_metrics()}
    accepted, by_position = (
        metrics[f"spec_decode_num_accepted_tokens{end}"] for end in ("", "_per_pos")
    )
    assert isinstance(accepted, Counter) and isinstance(by_position, Vector)
    assert accepted.value == sum(each.num_accepted_draft_tokens for each in own) > 0
    assert sum(by_position.values) == accepted.value and len(by_position.values) == 3
    assert metrics["spec_decode_num_drafts"].value == sum(each.num_spec_steps for each in own)
    assert metrics["generation_tokens"].value == 64
    with pytest.raises(ForerunError, match="lora_request"):
        llm.generate("red", lora_request=object())


@pytest.mark.parametrize(
    ("module", "command"), [("api_server", "serve"), ("run_batch", "run-batch")]
)
def test_modules_that_are_commands(module, command):
    words = [sys.executable, "-m", f"forerun.entrypoints.openai.{module}", "--help"]
    assert subprocess.check_output(words, text=True).startswith(f"usage: forerun {command} ")


def streamed(engine_args, params):
    async def collect():
        engine = AsyncLLM.from_engine_args(engine_args)
        try:
            return [output async for output in engine.generate("red", params, request_id="a")]
        finally:
            engine.shutdown()

    return asyncio.run(collect())


def stepped(engine_args, params):
    engine, outputs = LLMEngine.from_engine_args(engine_args), []
    engine.add_request("a", "red", params)
    engine.add_request("dropped", "blue", params)
    engine.abort_request("dropped")
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


@pytest.mark.parametrize("run", [streamed, stepped])
def test_output_kinds(tiny, near, run):
    options = {"n": 3, "seed": 1, "max_tokens": 40, "logprobs": 1, "prompt_logprobs": 0}
    options |= {"stop": ["e", " over"], "temperature": 0.7}
    [whole] = plain(tiny).generate("red", SamplingParams(**options))
    assert len({len(each.token_ids) for each in whole.outputs}) > 1
    engine_args = AsyncEngineArgs(model=tiny, speculative_model=near, num_speculative_tokens=2)

    [final] = run(engine_args, SamplingParams(**options, output_kind=RequestOutputKind.FINAL_ONLY))
    assert [each.text for each in final.outputs] == [each.text for each in whole.outputs]
    assert sum(each.spec_decode_metrics.num_accepted_draft_tokens for each in final.outputs) > 0

    deltas = run(engine_args, SamplingParams(**options, output_kind=RequestOutputKind.DELTA))
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [d.prompt_logprobs for d in deltas if d.prompt_logprobs] == [whole.prompt_logprobs]
    assert len(deltas) > 1 or run is streamed  # which skips to the latest on a busy machine
    for expected in whole.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == expected.index]
        assert "".join(part.text for part in parts) == expected.text
        assert [token for part in parts for token in part.token_ids] == expected.token_ids
        assert [entry for part in parts for entry in part.logprobs] == expected.logprobs
        assert [p.finish_reason for p in parts if p.finish_reason] == [expected.finish_reason]


def test_a_list_of_ids_is_a_prompt(tiny):
    llm, params = plain(tiny), greedy(max_tokens=3)
    [expected] = llm.generate(TokensPrompt(prompt_token_ids=[5, 6]), params)
    [alone] = llm.generate([5, 6], params)
    first, second = llm.generate([[5, 6], [7]], params)
    assert alone.prompt_token_ids == first.prompt_token_ids == [5, 6]
    assert alone.outputs[0].token_ids == expected.outputs[0].token_ids
    assert second.prompt_token_ids == [7]
    with pytest.raises(ForerunError, match="token id 'a'"):
        llm.generate([5, "a"], params)
