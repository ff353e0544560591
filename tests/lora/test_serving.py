"""Adapters as model names: in each protocol, in batch files and on the command line."""

import json
import shutil

import anthropic
import openai
import pytest

from forerun.cli.main import main
from support.adapters import request_for
from support.architectures import edit_json
from support.runs import greedy, plain
from support.servers import serve_thread

MESSAGES = [{"role": "user", "content": "red green"}]
NAMES = "base", "first", "claude-second"


@pytest.fixture(scope="module")
def modules(adapters):
    (first, _), (second, _) = adapters
    named = {"name": NAMES[2], "path": str(second), "base_model_name": "its base"}
    return [f"first={first}", json.dumps(named)]


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    """The answer to MESSAGES, by the model's name."""
    wanted = [None, *(request_for(folder) for folder, _ in adapters)]
    params = greedy(max_tokens=8, ignore_eos=False)
    outputs = plain(tiny, enable_lora=True).chat([MESSAGES] * 3, params, lora_request=wanted)
    assert len({output.outputs[0].text for output in outputs}) == 3
    return dict(zip(NAMES, outputs, strict=True))


@pytest.fixture(scope="module")
def server(tiny, modules):
    options = {"served_model_name": ["base"], "lora_modules": modules}
    with serve_thread(tiny, {"enable_lora": True}, **options) as endpoint:
        endpoint.turnstile.allow()
        yield endpoint


@pytest.mark.parametrize("name", NAMES)
def test_each_protocol(server, expected, name):
    client, asked = server.client(), {"model": name, "temperature": 0}
    chat = client.chat.completions.create(messages=MESSAGES, max_tokens=8, **asked)
    text = client.completions.create(prompt=expected[name].prompt_token_ids, max_tokens=8, **asked)
    response = client.responses.create(input=MESSAGES, max_output_tokens=8, **asked)
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model=name, messages=MESSAGES, max_tokens=8, extra_body={"temperature": 0}
    )
    texts = chat.choices[0].message.content, text.choices[0].text
    texts += response.output_text, message.content[0].text
    assert {own.strip() for own in texts} == {expected[name].outputs[0].text.strip()}
    assert {reply.model for reply in (chat, text, response, message)} == {name}


def test_the_list_of_models(server, tiny, adapters):
    client = server.client()
    assert [(card.id, card.root, card.parent) for card in client.models.list()] == [
        ("base", tiny, None),
        ("first", str(adapters[0][0]), "base"),
        (NAMES[2], str(adapters[1][0]), "its base"),
    ]
    assert client.models.retrieve("first").parent == "base"
    with pytest.raises(openai.NotFoundError, match="or an adapter"):  # a client names no path
        client.completions.create(model=str(adapters[0][0]), prompt="a")


def test_a_batch_file(tiny, adapters, modules, expected, tmp_path, capsys):
    body = {"messages": MESSAGES, "max_tokens": 8, "temperature": 0}
    rows = [
        {"custom_id": name, "url": "/v1/chat/completions", "body": body | {"model": name}}
        for name in NAMES
    ]
    given, written = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text("\n".join(map(json.dumps, rows)))
    first = shutil.copytree(adapters[0][0], tmp_path / "first")
    command = ["run-batch", tiny, "-i", str(given), "-o", str(written), "--enable-lora"]
    command += ["--served-model-name", "base", "--lora-modules", f"first={first}", modules[1]]
    assert main(command) == 0
    for line in map(json.loads, written.read_text().splitlines()):
        text = line["response"]["body"]["choices"][0]["message"]["content"]
        assert text.strip() == expected[line["custom_id"]].outputs[0].text.strip()

    edit_json(first / "adapter_config.json", lora_alpha=1)
    capsys.readouterr()
    assert main(command) == 1
    assert "lora_modules" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--lora-modules a=FIRST", "--enable-lora"),
        ("--enable-lora --lora-modules FIRST", "NAME=PATH"),
        ("--enable-lora --lora-modules a=FIRST a=FIRST", "two adapters called 'a'"),
        ('--enable-lora --lora-modules {"name":"a","paths":"b"}', "did you mean 'path'"),
        ('--enable-lora --lora-modules {"name":', "not valid JSON"),
        ("--enable-lora --lora-modules a=./absent", "The adapter ./absent does not exist"),
        ("--enable-lora --lora-modules a=FIRST --served-model-name a", "the model's own name"),
        ("--enable-lora --config YAML", "The adapter /absent does not exist"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_opened(adapters, tmp_path, capsys, flags, named):
    (tmp_path / "c.yaml").write_text("lora-modules:\n- name: a\n  path: /absent\n")
    flags = flags.replace("FIRST", str(adapters[0][0])).replace("YAML", str(tmp_path / "c.yaml"))
    assert main(["serve", str(tmp_path / "no-model"), "--port", "0", *flags.split()]) == 1
    assert named in capsys.readouterr().err
