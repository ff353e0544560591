"""Answers have the form that was asked for, and speculation changes none of their tokens."""

import json
import re
import shutil
import sys

import jsonschema
import pydantic
import pytest

from forerun import LLM, Drafter, ForerunError, SamplingParams, StructuredOutputsParams
from forerun.sampling import grammars
from forerun.sampling_params import GuidedDecodingParams
from support.architectures import edit_json
from support.drafts import engine_of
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

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green", "blü"]},
        "note": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 3},
        "kept": {"type": ["boolean", "null"]},
    },
    "required": ["colour", "note", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": -5, "maximum": 120}},
}


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    tame: bool


def formed(form, **options):
    return SamplingParams(**{"max_tokens": 200, "seed": 1, "structured_outputs": form, **options})


@pytest.fixture(scope="module")
def off(tiny):
    return plain(tiny)


@pytest.fixture(scope="module")
def automatic(tiny):
    return use_free_rows(LLM(tiny))


@pytest.mark.parametrize("drafter", ["bad", "tiny", "planned"])
def test_drafts_break_no_grammar(request, off, tiny, near, drafter):
    if drafter == "planned":
        llm = use_free_rows(LLM(tiny, speculative_model=near))
    else:
        llm = drafted(tiny, request.getfixturevalue(drafter), 5)
    params = [formed({"json": SCHEMA}, seed=i, temperature=i % 2, logprobs=2) for i in range(8)]
    params += [greedy()] * 3
    prompts = [random_prompt(5 + i, seed=i) for i in range(len(params))]
    answers = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]

    for prompt, own, found in zip(prompts, params, answers, strict=True):
        assert essence(found) == essence(answer(off, prompt, own))
    for found in answers[:8]:
        jsonschema.validate(json.loads(found.text), SCHEMA)
        assert found.finish_reason == "stop"
        assert found.spec_decode_metrics.num_accepted_draft_tokens > 0
    assert len({found.text for found in answers[:8]}) > 4


@pytest.mark.parametrize("temperature", [0, 1])
def test_each_backend_keeps_to_a_grammar_under_drafts(backend, tiny, near, temperature):
    prompt, params = random_prompt(9), formed({"json": SCHEMA}, temperature=temperature)
    found = answer(use_free_rows(LLM(tiny, speculative_model=near)), prompt, params)
    jsonschema.validate(json.loads(found.text), SCHEMA)
    assert found.token_ids == answer(plain(tiny), prompt, params).token_ids
    assert found.spec_decode_metrics.num_accepted_draft_tokens > 0


@pytest.mark.parametrize("rule", ["rejection_sampler", "typical_acceptance_sampler"])
def test_other_acceptance_rules_keep_to_the_grammar(tiny, near, rule):
    llm = drafted(tiny, near, 4, spec_decoding_acceptance_method=rule)
    [output] = llm.generate(CYCLE, formed({"json": SCHEMA}, n=6), use_tqdm=False)
    for found in output.outputs:
        jsonschema.validate(json.loads(found.text), SCHEMA)
        assert found.spec_decode_metrics.num_accepted_draft_tokens > 0


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"^\d{3}/[a-c]{2,4} é😀$"}, r"[0-9]{3}/[a-c]{2,4} é😀"),
        ({"choice": ['a "b"', "a", "line\n😀", "x|y"]}, r'a "b"|a|line\n😀|x\|y'),
        ({"choice": [f"item {i}" for i in range(3000)]}, r"item \d+"),
        ({"grammar": 'start: "sum " N ("+" N){1,3}\nN: /[0-9]/'}, r"sum \d(\+\d){1,3}"),
        ({"grammar": 'root ::= "pick " pair pair\npair ::= [xy] [01]'}, r"pick ([xy][01]){2}"),
        ({"json": Pet}, r'\{"name": ".*", "tame": (true|false)\}'),
        ({"json": json.dumps(Pet.model_json_schema())}, r'\{"name": ".*", "tame": \w+\}'),
        ({"json": {"const": {"a": [1]}}, "whitespace_pattern": "\t"}, r'\{\t?"a"\t?:[\t\[\]1]+\}'),
        (
            {"json": {"type": "object", "properties": {"id": {"const": 7}}, "required": ["id"]}}
            | {"disable_additional_properties": True, "disable_any_whitespace": False},
            r'\{\s*"id"\s*:\s*7\s*\}',
        ),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_each_form(off, automatic, form, pattern):
    params = formed(StructuredOutputsParams(**form), n=4)
    [expected], [output] = (llm.generate(CYCLE, params, use_tqdm=False) for llm in (off, automatic))
    assert list(map(essence, output.outputs)) == list(map(essence, expected.outputs))
    for found in output.outputs:
        assert re.fullmatch(pattern, found.text, re.DOTALL) and found.finish_reason == "stop"
    assert sum(found.spec_decode_metrics.num_accepted_draft_tokens for found in output.outputs) > 0


def test_any_json_object(off):
    quote, brace = (off.get_tokenizer().convert_tokens_to_ids(text) for text in '"}')
    params = formed({"json_object": True}, n=8, logit_bias={quote: 7, brace: 4}, max_tokens=900)
    [output] = off.generate(CYCLE, params, use_tqdm=False)
    objects = [json.loads(found.text) for found in output.outputs]
    assert all(isinstance(value, dict) for value in objects) and any(objects)


def test_the_older_spelling(off):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["fox"], backend="auto"))
    assert answer(off, CYCLE, params).text == "fox"


@pytest.mark.parametrize("length", [None, 6])
def test_forced_text_is_drafted_and_always_accepted(automatic, length):
    text = "Pack my box with 5 dozen JUGS!"
    found = answer(automatic, CYCLE, formed({"choice": [text]}, num_speculative_tokens=length))
    assert found.text == text
    assert_all_accepted(found)
    assert found.token_drafters.count("grammar") > 0.7 * len(found.token_ids)


def test_forbidden_drafts_take_no_rows(tiny):
    class Guesser(Drafter):
        def propose(self, draft):
            draft.offer([self.digit, self.letter, self.digit])
            draft.offer([self.letter])

    guesser = Guesser()
    llm = use_free_rows(LLM(tiny, drafters=[guesser], default_drafters=False))
    guesser.digit, guesser.letter = llm.get_tokenizer().convert_tokens_to_ids(["1", "a"])
    metrics = answer(llm, CYCLE, formed({"regex": "[0-9]{20}"})).spec_decode_metrics
    assert metrics.draft_tokens_by_drafter["custom"] == metrics.num_spec_steps > 0


def test_one_draft_runs_from_a_value_through_a_key_into_the_next_value():
    record = {"customer": "Quillon Varga", "town": "Zagreb", "street": "Ilica Promenade"}
    schema = {
        "type": "object",
        "properties": {key: {"type": "string"} for key in record},
        "required": list(record),
        "additionalProperties": False,
    }
    lines = "\n".join(f"{key}: {value}" for key, value in record.items())
    messages = [{"role": "user", "content": f"Write this as JSON.\n\n{lines}"}]
    llm = use_free_rows(LLM(SMOL, default_drafters=False, threads=1))
    [output] = llm.chat(messages, formed({"json": schema}, temperature=0), use_tqdm=False)
    found = output.outputs[0]
    assert json.loads(found.text) == record
    assert found.token_drafters.count(None) <= 4 and len(found.token_ids) > 25


def test_limits_and_other_options_under_a_grammar(off, automatic):
    cut = answer(automatic, CYCLE, formed({"json": SCHEMA}, max_tokens=5))
    assert (cut.finish_reason, len(cut.token_ids)) == ("length", 5)
    assert '{"colour": '.startswith(cut.text)

    assert answer(off, CYCLE, formed({"choice": ["a"]}, min_tokens=9)).text == "a"
    assert len(answer(off, CYCLE, formed({"regex": "7+"}, min_tokens=9)).text) >= 9
    ids = off.get_tokenizer().convert_tokens_to_ids(["3", "x"])
    assert answer(off, CYCLE, formed({"regex": r"\d{4}"}, allowed_token_ids=ids)).text == "3333"


def test_preempted_sequences_keep_their_place(off, tiny):
    llm = use_free_rows(LLM(tiny, num_gpu_blocks_override=10, max_model_len=128))
    params = formed({"json": SCHEMA}, n=6, max_tokens=90)
    [expected], [output] = (each.generate("a", params, use_tqdm=False) for each in (off, llm))
    assert list(map(essence, output.outputs)) == list(map(essence, expected.outputs))
    assert engine_of(llm).scheduler.preemptions > 0


def test_a_grammar_is_compiled_once(off, monkeypatch):
    compiled = []
    monkeypatch.setattr(grammars, "check_in_isolation", compiled.append)
    for word in ("once", "twice", "once"):
        assert answer(off, CYCLE, formed({"choice": [word]})).text == word
    assert len(compiled) == 2


def nested_arrays(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


CHAIN = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(4000)} | {"4000": {}}
RULES = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(12_000))


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "strng"}}, "type: strng"),
        ({"json": {"minLength": "1"}}, "minLength"),
        ({"json": {"required": "a"}}, "required"),
        ({"json": {"properties": {"a": "string"}}}, "keyword properties"),
        ({"json": {"items": 3}}, "keyword items"),
        ({"json": {"$ref": "#/nowhere"}}, "keyword $ref"),
        ({"json": {"$ref": "other.json"}}, "keyword $ref"),
        ({"json": {"type": "string", "pattern": "(a"}}, "keyword pattern"),
        ({"json": {"enum": []}}, "keyword enum"),
        ({"json": {"type": "number", "multipleOf": 0}}, "keyword multipleOf"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#"}}, "no text can match"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": []}, "must be a JSON object"),
        ({"json": nested_arrays(64)}, "64 levels"),
        ({"json": "[" * 100_000}, "64 levels"),
        ({"json": {"description": "a" * 2**18}}, "262,144 characters"),
        ({"regex": "a" * 2**19}, "262,144 characters"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too complex"),
        ({"grammar": f'start: r0\n{RULES}r12000: "b"'}, "too complex"),
        ({"regex": "a{20000}"}, "forces over"),
        ({"regex": "[ab]c{20000}"}, "forces over"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": ""}, "empty"),
        ({"choice": []}, "empty"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "what is this"}, "neither Lark"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({}, "exactly one"),
        ({"regexp": "a"}, "did you mean 'regex'"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ("json", "must be a StructuredOutputsParams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_forms_are_refused_by_name(off, form, words):
    with pytest.raises(ForerunError, match=re.escape(words)) as caught:
        answer(off, CYCLE, formed(form))
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
    assert answer(off, CYCLE, formed({"choice": ["fine"]})).text == "fine"


def test_the_deepest_schema_allowed_compiles(off):
    assert answer(off, CYCLE, formed({"json": nested_arrays(63)}, max_tokens=2)).token_ids


def test_ignore_eos_is_refused():
    with pytest.raises(ForerunError, match="ignore_eos"):
        formed({"regex": "a"}, ignore_eos=True)


def test_an_end_of_text_id_that_no_token_has_does_not_rule_out_grammars(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[0, 50256])
    assert answer(plain(folder), CYCLE, formed({"choice": ["7"]})).text == "7"


def test_an_end_of_text_token_that_is_also_text_ends_no_answer_early(tiny, off, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    letter = off.get_tokenizer().convert_tokens_to_ids("x")
    edit_json(folder / "generation_config.json", eos_token_id=[0, letter])
    found = answer(plain(folder), CYCLE, formed({"regex": "[xy]{3}y*"}, logit_bias={letter: 100}))
    assert (found.text, found.finish_reason) == ("yyy", "stop")


def test_a_long_grammar_is_tried_without_the_modules_of_the_working_folder(
    tiny, tmp_path, monkeypatch
):
    (tmp_path / "subprocess.py").write_text("raise SystemExit('a script of the user')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    form = {"grammar": 'start: "7"' + " " * 3000}
    assert answer(plain(tiny), CYCLE, formed(form)).text == "7"
