import logging
import re
from pathlib import Path

import pytest

from forerun import LLM, Drafter, ForerunError, SamplingParams
from forerun.speculation.drafters.ngram import lookup
from support.models import CYCLE, SMOL
from support.runs import (
    answer,
    assert_all_accepted,
    drafted,
    essence,
    greedy,
    plain,
    random_prompt,
    use_free_rows,
)


def proposals(llm, tokens):
    """The chain that the engine would draft after these tokens."""
    engine = llm._engine
    sequence = (
        engine.input_processor.request({"prompt_token_ids": tokens}, greedy()).choices[0].sequence
    )
    engine.scheduler.add(sequence)
    load = engine._draft(engine.scheduler.schedule(999), has_room=True).load
    tree = engine.speculator.draft([sequence], load, lambda _, rows: rows).trees[sequence]
    engine.reset()
    return [node.token for node in tree.rows[1:]]


@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        ([5, 6, 7, 10, 11, 12, 9, 7, 20, 21, 22, 5, 6, 7], {}, [10, 11, 12]),
        ([5, 6, 7, 10, 11, 12, 9, 7, 20, 21, 22, 5, 6, 7], {"max": 1}, [20, 21, 22]),
        ([5, 6, 7, 10, 11, 12, 9, 7, 20, 21, 22, 5, 6, 7], {"min": 4}, []),
        ([5, 6, 7, 10, 11, 12, 9, 7, 20, 21, 22, 5, 6, 7], {"min": 3, "max": 3}, [10, 11, 12]),
        ([9, 5, 6, 5], {}, [6, 5, 6]),
        ([5, 6, 7], {}, []),
    ],
)
def test_lookup_follows_the_longest_match(tiny, tokens, options, expected):
    options = {f"ngram_prompt_lookup_{name}": value for name, value in options.items()}
    assert proposals(drafted(tiny, "[ngram]", 3, **options), tokens) == expected


def test_with_no_flags_a_real_model_speculates():
    llm = use_free_rows(LLM(SMOL))
    completion = answer(llm, CYCLE.strip(), greedy())
    assert completion.text == (" " + CYCLE).rstrip()
    assert completion.spec_decode_metrics.accepted_tokens_by_drafter["lookup"] > 24
    assert completion.spec_decode_metrics.draft_tokens_by_drafter.keys() <= {"lookup", "recycling"}


@pytest.mark.parametrize("shares", [False, True])
def test_one_request_teaches_another_only_if_that_is_asked_for(tiny, shares):
    llm, prompt = use_free_rows(LLM(tiny, share_drafts=shares)), random_prompt(5)
    first, second = (answer(llm, prompt, greedy()) for _ in range(2))
    assert first.token_ids == second.token_ids
    accepted = [one.spec_decode_metrics.num_accepted_draft_tokens for one in (first, second)]
    assert [count > 16 for count in accepted] == [False, shares]
    assert first.spec_decode_metrics.num_draft_tokens > 0


@pytest.mark.parametrize(("label", "learns"), [("ours", True), ("theirs", False)])
def test_shared_drafts_stay_within_a_namespace(tiny, label, learns):
    engine = use_free_rows(LLM(tiny, share_drafts=True))._engine
    drafts = []
    for own in ("ours", label):
        request = engine.input_processor.request(random_prompt(5), greedy())
        request.isolate(own)
        list(engine.run([request]))
        drafts.append(request.output().outputs[0].spec_decode_metrics)
    assert (drafts[1].num_accepted_draft_tokens > 16) == learns
    assert drafts[0].num_draft_tokens > 0


def test_shared_answers_stay_bounded_however_many_namespaces_there_are(monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_SHARED_TOKENS", 100)
    answers = lookup._SharedAnswers()
    for index in range(500):
        answers.of(b"idle %d" % index)
        answers.add(b"%d" % (index % 40), [index] * 7)
        assert sum(len(corpus.tokens) + 1 for corpus in answers._corpora.values()) <= 100
    assert answers.of(b"19").tokens[-7:] == [499] * 7


def test_recycling_offers_what_the_target_ranked_highest_after_a_token(tiny):
    llm = use_free_rows(LLM(tiny, ngram_prompt_lookup_min=999))
    completion = answer(llm, CYCLE, greedy(max_tokens=300))
    assert essence(completion) == essence(answer(plain(tiny), CYCLE, greedy(max_tokens=300)))
    assert set(completion.spec_decode_metrics.accepted_tokens_by_drafter) == {"recycling"}


def test_the_default_drafters_can_be_turned_off_and_stay_out_of_fixed_chains(tiny, near):
    params = greedy(allowed_token_ids=[40, 41, 42])
    for llm in (drafted(tiny, near, None, default_drafters=False), drafted(tiny, near, 4)):
        metrics = answer(use_free_rows(llm), CYCLE, params).spec_decode_metrics
        assert set(metrics.draft_tokens_by_drafter) == {"model"}


def test_a_draft_models_branches_and_its_kv_stay_true_in_a_tree(tiny):
    """Drafting for itself, the target's first choice is right wherever its KV is."""
    llm = use_free_rows(drafted(tiny, tiny, None, block_size=4))
    answer(llm, CYCLE, greedy(allowed_token_ids=list(range(40, 48)), max_tokens=200))
    stats = llm._engine.stats().speculation.drafters
    assert stats["model"].right_first_choices == stats["model"].first_choices > 50
    assert stats["model"].proposed > stats["model"].accepted
    assert stats["lookup"].accepted > 0


def test_self_in_the_targets_own_format_is_always_right(tiny):
    assert_all_accepted(answer(drafted(tiny, "[self]", 4, quantization="int4"), CYCLE, greedy()))


def test_a_drafter_becomes_int8_unless_told_otherwise(tiny, near, caplog):
    with caplog.at_level(logging.INFO):
        for quantization in (None, "int4", "none"):
            drafted(tiny, near, 1, speculative_model_quantization=quantization)
    assert re.findall(r"Drafters: \S+ \((\w+)\)", caplog.text) == ["int8", "int4", "float32"]


def test_a_drafter_that_is_large_beside_its_model_becomes_int4(tiny, bad, caplog, monkeypatch):
    monkeypatch.setattr("forerun.speculation.drafters.model.draft_model._CACHED_BYTES", 0)
    with caplog.at_level(logging.INFO):
        drafted(tiny, bad, 1, quantization="int8")
        monkeypatch.setattr("forerun.speculation.drafters.model.draft_model._LARGE_SHARE", 0.9)
        drafted(tiny, bad, 1, quantization="int8")
    assert re.findall(r"Drafters: \S+ \((\w+)\)", caplog.text) == ["int4", "int8"]


def test_a_random_drafter_at_a_fixed_length_is_suspended_with_one_warning(tiny, bad, caplog):
    params = greedy(max_tokens=200)
    completion = answer(drafted(tiny, bad, 4), random_prompt(9), params)
    assert essence(completion) == essence(answer(plain(tiny), random_prompt(9), params))
    assert 64 <= completion.spec_decode_metrics.num_spec_steps < 80
    [warning] = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert "suspended" in warning


class TestPrediction:
    MESSAGES = ({"role": "user", "content": "Explain why the sky is blue."},)

    @pytest.fixture(scope="class")
    @classmethod
    def ask(cls):
        llm = use_free_rows(LLM(SMOL, quantization="int8", default_drafters=False))

        def ask(prediction=None):
            params = SamplingParams(temperature=0, max_tokens=64, prediction=prediction)
            return llm.chat(list(cls.MESSAGES), params)[0].outputs[0]

        return ask

    @pytest.mark.parametrize("new_words", [["zebra"], [], ["one", "two", "three", "four"]])
    def test_it_finds_its_place_again_after_a_difference(self, ask, new_words):
        expected = ask()
        words = expected.text.split(" ")
        completion = ask(" ".join([*words[:20], *new_words, *words[21:]]))
        assert essence(completion) == essence(expected)
        metrics = completion.spec_decode_metrics
        assert 57 <= metrics.accepted_tokens_by_drafter["prediction"] < metrics.num_draft_tokens
        assert metrics.num_spec_steps <= 6

    @pytest.mark.parametrize("prediction", ["", "zebra " * 10**6, "\ud800"], ids=len)
    def test_a_useless_one_changes_nothing(self, ask, prediction):
        assert essence(ask(prediction)) == essence(ask())

    def test_one_that_cannot_be_used_is_reported(self, tiny, caplog):
        answer(drafted(tiny, tiny, 2), CYCLE, greedy(prediction="red"))
        assert "prediction goes unused" in caplog.text


def test_the_drafter_in_the_docs_works(capsys):
    page = (Path(__file__).parents[2] / "docs/drafters.md").read_text()
    [example] = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "class " in code
    ]
    assert len(example.splitlines()) <= 30
    exec(example, {})
    assert int(capsys.readouterr().out.split()[-1]) > 0


@pytest.mark.parametrize(
    ("misdeed", "reason"),
    [
        (lambda draft: 1 / 0, "ZeroDivisionError"),
        (lambda draft: draft.offer([999]), "token id 999"),
        (lambda draft: draft.offer(["a"]), "TypeError"),
        (lambda draft: draft.offer([5], float("nan")), "confidence nan"),
    ],
)
def test_a_users_drafter_that_fails_is_dropped(tiny, caplog, misdeed, reason):
    class Faulty(Drafter):
        name = "faulty"

        def propose(self, draft):
            draft.offer([7], 0.5)
            if len(draft.tokens) > draft.prompt_length + 3:
                misdeed(draft)

    llm = LLM(tiny, drafters=[Faulty()], num_speculative_tokens=2)
    completion = answer(llm, CYCLE, greedy())
    assert essence(completion) == essence(answer(plain(tiny), CYCLE, greedy()))
    assert completion.spec_decode_metrics.draft_tokens_by_drafter["faulty"] > 0
    [error] = [r.message for r in caplog.records if r.levelno == logging.ERROR]
    assert "faulty failed and is dropped" in error
    assert reason in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_model": "[lookup]"}, r"no drafter \[lookup\]"),
        ({"speculative_model_quantization": "int4"}, "no speculative_model"),
        ({"drafters": [object()]}, "instances of forerun.Drafter"),
        ({"drafters": [Drafter(), Drafter()]}, "already called 'custom'"),
    ],
)
def test_drafter_options_that_make_no_sense(tiny, options, message):
    with pytest.raises(ForerunError, match=message):
        LLM(tiny, **options)
