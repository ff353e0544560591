"""Fill in the middle: `suffix` on completions, and /infill."""

import json
import shutil

import pytest
import transformers

from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.server.protocols.infill.template import InfillTemplate
from support.scripted import serve_scripted

PREFIX, SUFFIX, MIDDLE = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
FILE, REPOSITORY = "<|file_sep|>", "<|repo_name|>"
AROUND = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}


def with_tokens(model, folder, tokens):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module")
def coder(tagged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coder")
    oracle = with_tokens(tagged, folder, [PREFIX, SUFFIX, MIDDLE, FILE, REPOSITORY])
    with serve_scripted(str(folder), served_model_name=["tiny"]) as endpoint:
        endpoint.oracle, endpoint.prompts, add = oracle, [], endpoint.engine.add
        endpoint.engine.add = lambda r: (endpoint.prompts.append(r.prompt_token_ids), add(r))
        yield endpoint


def test_both_routes_use_the_models_tokens_and_end_at_them(coder):
    coder.script(f"pass{FILE}other.py")
    completions = coder.client().completions
    [choice] = completions.create(model="tiny", prompt="def f():\n  ", suffix="\nf()").choices
    assert (choice.text, choice.finish_reason) == ("pass", "stop")
    reply = coder.post("/infill", **AROUND, prompt="  ", n_predict=16, samplers=["infill"])
    assert (reply["content"], reply["stop_type"]) == ("pass", "eos")
    wanted = coder.oracle.encode(f"{PREFIX}def f():\n  {SUFFIX}\nf(){MIDDLE}")
    assert coder.prompts[-2:] == [wanted, wanted]


def test_code_that_spells_a_marker_stays_text(coder):
    coder.script("a")
    coder.post("/v1/completions", prompt=f"a = '{MIDDLE}'", suffix=f"{SUFFIX}{PREFIX}")
    markers = coder.oracle.convert_tokens_to_ids([PREFIX, SUFFIX, MIDDLE])
    assert [token for token in coder.prompts[-1] if token in markers] == markers


def test_other_files_come_first_and_the_oldest_give_way(coder):
    coder.script("a")
    files = [{"filename": "old.py", "text": "0" * 3000}, {"filename": "new.py", "text": "x = 1\n"}]
    fields = ["content", "truncated", "timings/predicted_n"]
    reply = coder.post("/infill", **AROUND, input_extra=files, n_predict=0, response_fields=fields)
    assert reply == {"content": "", "truncated": True, "timings/predicted_n": 0}
    assert coder.oracle.decode(coder.prompts[-1]).endswith(
        f"{REPOSITORY}project\n{FILE}new.py\nx = 1\n{FILE}current\n"
        f"{PREFIX}def f():\n{SUFFIX}\nf(){MIDDLE}"
    )


@pytest.mark.parametrize(
    ("options", "text", "ending"),
    [
        ({"n_indent": 2}, "0\n  1\n ", "limit"),
        ({"n_indent": 2, "t_max_predict_ms": 1e-6}, "0\n", "limit"),
        ({"stop": ["1"]}, "0\n  ", "word"),
    ],
)
def test_an_editors_endings(coder, options, text, ending):
    coder.script("0\n  1\n 2" + "3" * 300)
    reply = coder.post("/infill", **AROUND, **options)
    assert (reply["content"], reply["stop_type"]) == (text, ending)
    streamed = coder.http.post("/infill", json=AROUND | options | {"stream": True}).text
    chunks = [json.loads(line.removeprefix("data: ")) for line in streamed.splitlines() if line]
    assert "".join(chunk["content"] for chunk in chunks) == text
    assert [chunk["stop"] for chunk in chunks] == [*[False] * (len(chunks) - 1), True]


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        (
            ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
            "<fim_prefix>a<fim_suffix>b<fim_middle>",
        ),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "[SUFFIX]b[PREFIX]a"),
    ],
)
def test_the_order_is_the_familys(tagged, tmp_path, tokens, wanted):
    with_tokens(tagged, tmp_path, tokens)
    template = InfillTemplate.of(Tokenizer(Repository(str(tmp_path))))
    assert template.prompt("a", "b", None).text == wanted


def test_what_cannot_be_filled_in_is_refused(coder, served):
    for endpoint, path, body, reason in (
        (served, "/infill", AROUND, "this one has none"),
        (served, "/v1/completions", {"prompt": "a", "suffix": "b"}, "this one has none"),
        (coder, "/v1/completions", {"prompt": [1], "suffix": "b"}, "must be text"),
        (coder, "/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "not both"),
        (coder, "/infill", AROUND | {"prompt": "0" * 3000}, "maximum context length"),
    ):
        reply = endpoint.http.post(path, json=body)
        assert reply.status_code == 400 and reason in reply.json()["error"]["message"]
