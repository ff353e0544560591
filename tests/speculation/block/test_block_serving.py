"""Block drafters under the planner, their spellings, and what is refused."""

import pytest
import torch

from forerun import LLM, SamplingParams, StructuredOutputsParams
from forerun.errors import ModelError, OptionError
from forerun.speculation.planning.planner import RowPrices
from support import blocks
from support.architectures import edit_json
from support.blocks import PROMPTS, RECORDED, rewritten, toy_prompt
from support.drafts import drafter_of, engine_of, watch_logits
from support.models import write_llama
from support.runs import answer, drafted, greedy, plain, random_prompt, use_free_rows

KINDS = ["dflash", "dflash2", "dspark"]


def accepted_by(completion, name):
    return completion.spec_decode_metrics.accepted_tokens_by_drafter.get(name, 0)


def alone(model, drafter, **options):
    return drafted(model, str(drafter), None, default_drafters=False, **options)


@pytest.mark.parametrize("name", KINDS)
def test_trees_leave_the_tokens_alone(name, toy, backend):
    prompts = [toy_prompt(length, length) for length in (1, 16, 45)]
    params = [
        greedy(logprobs=2),
        greedy(temperature=0.8, seed=3, top_p=0.9),
        greedy(repetition_penalty=1.2, max_tokens=35),  # to the end of the context
    ]
    options = backend.steady | {"max_model_len": 80}
    llm = use_free_rows(drafted(toy.path, str(RECORDED / name), None, **options))
    outputs, wanted = (
        [own.outputs[0] for own in engine.generate(prompts, params, use_tqdm=False)]
        for engine in (llm, plain(toy.path, **options))
    )
    assert list(map(backend.essence, outputs)) == list(map(backend.essence, wanted))
    assert all(accepted_by(own, name) for own in outputs)
    assert engine_of(llm).stats().speculation.drafters[name].state != "failed"


@pytest.mark.parametrize("name", KINDS)
def test_a_tree_accepts_more_than_the_chain_of_first_choices(name, toy):
    def steps(llm):
        outputs = llm.generate([toy_prompt(9, seed) for seed in range(6)], greedy())
        return sum(sum(own.outputs[0].spec_decode_metrics.acceptance_histogram) for own in outputs)

    chain = drafted(toy.path, str(RECORDED / name), blocks.depth_of(name))
    assert steps(use_free_rows(alone(toy.path, RECORDED / name))) < steps(chain)


@pytest.mark.parametrize("name", KINDS)
def test_under_a_grammar(name, toy):
    """The toy's words are bytes of UTF-8, and this lets only some of them follow each other."""
    grammar = StructuredOutputsParams(regex="[\u00a5-\u017f]{20}")
    params = SamplingParams(temperature=0, max_tokens=48, structured_outputs=grammar)
    own = answer(use_free_rows(alone(toy.path, RECORDED / name)), PROMPTS[0], params)
    assert own.token_ids == answer(plain(toy.path), PROMPTS[0], params).token_ids
    assert accepted_by(own, name) > 8


def test_rejection_sampling_draws_from_the_selectors_candidates(toy):
    options = {"spec_decoding_acceptance_method": "rejection_sampler"}
    llm = drafted(toy.path, str(RECORDED / "dflash2"), 5, **options)
    assert accepted_by(answer(llm, PROMPTS[0], greedy(temperature=0.5, seed=1)), "dflash2") > 8


def with_prices(llm, row_price, pass_price):
    """Fixes what a draft row and a block's pass cost, in tokens."""
    prices = RowPrices(1.0, [row_price * rows for rows in range(33)])
    engine_of(llm).speculator.planner.prices = lambda *_: prices
    pacer = drafter_of(llm)._block_pacer
    pacer._block_costs.seconds = lambda shape: pass_price
    pacer._prefill_costs.seconds = lambda shape: 0.0
    return llm


def test_only_as_much_is_verified_as_pays(toy):
    def rows_and_scored(row_price):
        llm = with_prices(alone(toy.path, RECORDED / "dspark"), row_price, 0.01)
        seen = watch_logits(llm)
        metrics = answer(llm, PROMPTS[0], greedy(max_tokens=96)).spec_decode_metrics
        assert metrics.num_accepted_draft_tokens
        roots = len({known for known, _ in seen})
        return metrics.num_draft_tokens / roots, len(seen) / roots

    cheap, dear = rows_and_scored(0.02), rows_and_scored(0.7)
    assert cheap[0] > 2 * dear[0]
    assert cheap[1] > 1.5 * dear[1]  # and the tree is not even grown


def test_a_block_that_costs_more_than_it_brings_is_not_run(toy):
    llm = with_prices(alone(toy.path, RECORDED / "dspark"), 0.02, 10.0)
    seen = watch_logits(llm)
    answer(llm, PROMPTS[0], greedy())
    assert not seen


def test_a_random_drafter_comes_to_rest_and_is_reported(toy, tmp_path, caplog):
    def scrambled(tensors):
        torch.manual_seed(0)
        return {name: torch.randn_like(own) for name, own in tensors.items()}

    llm = alone(toy.path, rewritten("dflash2", tmp_path, tensors=scrambled))
    seen = watch_logits(with_prices(llm, 0.1, 0.3))
    answer(llm, PROMPTS[0], greedy(max_tokens=200))
    assert 0 < len({known for known, _ in seen}) < 30
    assert "dflash2 is not paying" in caplog.text


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("dflash", {"method": "dflash"}),
        ("dflash2", {"method": "dflash", "parallel_drafting": True}),
        ("dspark", {"method": "dspark"}),
    ],
)
def test_the_spellings_of_vllm(name, keys, toy):
    config = {"model": str(RECORDED / name), "num_speculative_tokens": 3} | keys
    assert accepted_by(answer(LLM(toy.path, speculative_config=config), PROMPTS[0], greedy()), name)


def test_a_checkpoint_of_speculators_as_the_model(toy, tmp_path):
    def naming_the_toy(config):
        config["speculators_config"]["verifier"]["name_or_path"] = toy.path
        return config

    llm = use_free_rows(LLM(rewritten("dspark", tmp_path, naming_the_toy)))
    assert accepted_by(answer(llm, PROMPTS[0], greedy()), "dspark")


@pytest.fixture(scope="module")
def pard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pard")
    write_llama(folder)
    edit_json(folder / "config.json", pard_token=5)
    return str(folder)


@pytest.mark.parametrize(("parallel", "name"), [(None, "pard"), (True, "pard"), (False, "model")])
def test_parallel_drafting(parallel, name, tiny, pard):
    config = {"model": pard, "method": "draft_model", "parallel_drafting": parallel}
    llm = use_free_rows(LLM(tiny, speculative_config=config, default_drafters=False))
    own = answer(llm, random_prompt(300), greedy())
    assert own.token_ids == answer(plain(tiny), random_prompt(300), greedy()).token_ids
    assert accepted_by(own, name)


def test_options_that_do_not_fit(toy, tiny, bad, pard):
    for keys, reason in [
        ({"method": "dspark"}, "given as 'dspark', but .* is 'dflash'"),
        ({"method": "eagle3"}, "given as 'eagle3'"),
        ({"num_speculative_tokens": 6}, "5 tokens a pass; unset it, or set it to at most 5"),
    ]:
        with pytest.raises(OptionError, match=reason):
            LLM(toy.path, speculative_config={"model": str(RECORDED / "dflash")} | keys)
    with pytest.raises(OptionError, match="pard_token"):
        LLM(tiny, speculative_config={"model": bad, "parallel_drafting": True})
    with pytest.raises(OptionError, match="given as 'dflash'"):
        LLM(tiny, speculative_config={"model": pard, "method": "dflash"})


def without(start):
    return lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(start)}


def setting(**values):
    return lambda config: config | values


def keep(own):
    return own


@pytest.mark.parametrize(
    ("name", "config", "tensors", "reason"),
    [
        ("dflash", setting(aux_hidden_state_layer_ids=[1, 9]), keep, "has layers 0 to 3"),
        ("dflash", setting(aux_hidden_state_layer_ids=[1, 2, 3]), keep, r"fc.weight as \[32, 64\]"),
        ("dflash", setting(aux_hidden_state_layer_ids="all"), keep, "aux_hidden_state_layer_ids"),
        ("dflash", setting(num_target_layers=36), keep, "a model of 36 layers"),
        ("dflash", setting(mask_token_id=None), keep, "mask_token_id"),
        ("dflash", setting(mask_token_id=151669), keep, "masks with token 151669"),
        ("dflash", setting(block_size=4000), keep, "block_size"),
        ("dflash", setting(projector_type="domino"), keep, "projector_type to domino"),
        ("dflash", keep, without("d2t"), "no vocabulary map"),
        ("dflash", keep, lambda own: own | {"sinks": torch.ones(4)}, "no use for sinks"),
        ("dflash2", keep, without("candidate_selector"), "lacks the tensor candidate_selector"),
        ("dflash2", setting(conv_group_size=5), keep, "conv_group_size"),
        ("dspark", keep, without("markov_head"), "lacks the tensor markov_head"),
        ("dspark", setting(markov_head_type="rnn"), keep, "lacks the tensor markov_head.joint"),
    ],
)
def test_a_drafter_that_does_not_fit(name, config, tensors, reason, toy, tmp_path):
    with pytest.raises(ModelError, match=reason):
        LLM(toy.path, speculative_model=rewritten(name, tmp_path, config, tensors))


def test_a_drafter_for_a_wider_model(tiny):
    with pytest.raises(ModelError, match="hidden size 72"):
        LLM(tiny, speculative_model=str(RECORDED / "dflash"))


def test_a_drafter_that_names_no_model_is_no_model(tmp_path):
    with pytest.raises(ModelError, match="give the model first"):
        LLM(rewritten("dflash", tmp_path, blocks.authors_config))


def test_a_pard_token_outside_the_vocabulary(tiny, tmp_path):
    write_llama(tmp_path)
    edit_json(tmp_path / "config.json", pard_token=9000)
    with pytest.raises(ModelError, match="pard_token"):
        LLM(tiny, speculative_model=str(tmp_path))
