"""A request fails only for its own grammar and answer, whatever others have explored."""

import re

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.sampling import constraint, grammars
from support.grammars import BYTES, allowed, random_text, start_of
from support.runs import answer, plain, use_free_rows

REGEX = ".{0,100}[0-9].{0,100}"


def limit_states(monkeypatch, fewest, most):
    """Returns a list that gets the limit of each automaton that is compiled."""
    monkeypatch.setattr(constraint, "FEWEST_STATES", fewest)
    monkeypatch.setattr(constraint, "MOST_STATES", most)
    compiled, original = [], constraint.Automaton.__init__

    def recorded(self, lark, index, shared_states):
        compiled.append(shared_states)
        original(self, lark, index, shared_states)

    monkeypatch.setattr(constraint.Automaton, "__init__", recorded)
    return compiled


def test_requests_outlive_the_automaton_that_they_share(tiny, monkeypatch):
    form = {"regex": REGEX}
    params = [SamplingParams(seed=i, max_tokens=30, structured_outputs=form) for i in range(12)]

    def tokens(llm):
        outputs = llm.generate(["a"] * len(params), params, use_tqdm=False)
        return [output.outputs[0] for output in outputs]

    compiled = limit_states(monkeypatch, 2**18, 2**18)
    expected = tokens(plain(tiny, threads=1))
    assert len(compiled) == 1

    monkeypatch.undo()
    compiled = limit_states(monkeypatch, 64, 256)
    found = tokens(use_free_rows(LLM(tiny, max_num_seqs=4, threads=1)))
    assert [one.token_ids for one in found] == [one.token_ids for one in expected]
    assert compiled.count(256) > 2
    assert sum(one.spec_decode_metrics.num_accepted_draft_tokens for one in found) > 0


@pytest.mark.parametrize("states", [3, 17, 60])
def test_a_break_at_any_point_changes_no_answer_of_the_grammar(monkeypatch, states):
    properties = {"first": {"type": "string", "maxLength": 9}, "second": {"enum": [10, 200, "x"]}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    form = {"json": schema | {"additionalProperties": False}}

    def trace(start, text):
        places = [start]
        for byte in text.encode():
            assert places[-1].allows(byte)
            places.append(places[-1].after([byte]))
        return [(place.is_end, place.forced_text, allowed(place)) for place in places]

    whole = start_of(**form)
    texts = [random_text(whole, seed) for seed in range(3)]
    expected = [trace(whole, text) for text in texts]
    compiled = limit_states(monkeypatch, states, states)
    small = start_of(**form)
    assert [trace(small, text) for text in texts] == expected
    assert len(compiled) > 2 and expected[0][-1] == (True, b"", [BYTES.eos_token])


def test_an_answer_that_breaks_an_automaton_of_its_own_fails_alike_every_time(tiny, monkeypatch):
    limit_states(monkeypatch, 24, 24)
    monkeypatch.setattr(constraint, "_OWN_STATES", 24)
    llm, messages = plain(tiny, threads=1), []
    params = SamplingParams(max_tokens=20, structured_outputs={"regex": "[ab]{3}.{400}|[cd]{3}"})
    letters = llm.get_tokenizer().convert_tokens_to_ids(list("ac"))
    for _ in range(2):
        params.allowed_token_ids = letters[:1]
        with pytest.raises(ForerunError, match="too complex") as caught:
            answer(llm, "a", params)
        messages.append(str(caught.value))
        params.allowed_token_ids = letters[1:]
        assert answer(llm, "a", params).text == "ccc"
    assert messages[0] == messages[1] and not re.search(r"\d", messages[0])


def test_a_grammar_that_has_grown_takes_the_room_of_several(tiny, monkeypatch):
    compiled = limit_states(monkeypatch, 64, 256)
    monkeypatch.setattr(grammars, "_MOST_KEPT_STATES", 400)
    llm = plain(tiny, threads=1)

    def compilations(regex):
        before = len(compiled)
        answer(llm, "a", SamplingParams(max_tokens=200, structured_outputs={"regex": regex}))
        return len(compiled) - before

    assert [compilations(regex) for regex in "abab"] == [1, 1, 0, 0]
    assert compilations("[cd]{100}") == 2
    assert [compilations(regex) for regex in "ba"] == [0, 1]


def test_a_finished_answer_keeps_no_states_of_a_broken_automaton(monkeypatch):
    limit_states(monkeypatch, 64, 256)
    start = start_of(regex="a|[bc]{100}")
    finished, place = start.after([ord("a")]), start
    assert not finished.matcher.is_error()
    for _ in range(100):
        place.mask()
        place = place.after([ord("b")])
    assert place.is_end and not place.fault and place.automaton is not finished.automaton
    assert finished.matcher.is_error() and allowed(finished) == [BYTES.eos_token]
