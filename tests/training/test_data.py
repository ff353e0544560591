"""--data, and the text that the model writes."""

import json
import shutil

import pytest

from forerun.checkpoints.chat_template import ChatTemplate
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ForerunError
from forerun.training.data import read_data
from forerun.training.features import Features
from forerun.training.prompt_source import PromptSource, Script
from support.models import CHAT_TEMPLATE
from support.training import refusal, train

TEMPLATE = ChatTemplate(CHAT_TEMPLATE, {})
QUESTIONS = [f"Was ist {number} + ü?" for number in range(9)]
ASKED = [Script([{"role": "user", "content": question}]) for question in QUESTIONS]
SHAPES = {
    "string": lambda text: text,
    "prompt": lambda text: {"prompt": text, "completion": "No.", "messages": None},
    "openai": lambda text: {
        "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "No."}]
    },
    "sharegpt": lambda text: {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]
    },
    "alpaca": lambda text: {"instruction": text, "input": "", "output": "No."},
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_prompts(shape, tmp_path):
    rows = list(map(SHAPES[shape], QUESTIONS))
    assert read_data([write_rows(tmp_path / "a.jsonl", rows + rows[:2])], TEMPLATE) == ASKED
    (tmp_path / "b").write_text(json.dumps(rows, indent=2), "utf-16", newline="\r\n")
    assert read_data([tmp_path / "b"], TEMPLATE) == ASKED


def test_plain_text_has_a_prompt_a_line(tmp_path):
    (tmp_path / "a.txt").write_text(" \r\n\r\n".join(QUESTIONS), "utf-8-sig")
    assert read_data([tmp_path / "a.txt"], TEMPLATE) == ASKED


def test_context_is_kept(tmp_path):
    turns = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Yes?"), ("human", "Bye")]
    rows = [
        {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]},
        {"instruction": "Add.", "input": "1, 2"},
        {"text": "Once upon"},
    ]
    chat, alpaca, raw, *_ = read_data([write_rows(tmp_path / "a", rows + QUESTIONS)], TEMPLATE)
    assert [message["role"] for message in chat.prompt] == ["system", "user", "assistant", "user"]
    assert alpaca.prompt == [{"role": "user", "content": "Add.\n\n1, 2"}]
    assert raw.prompt == "Once upon"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": oops}', "not valid JSON"),
        ('{"question": "Why?"}', "needs one of"),
        ("7", "must be text"),
        ('{"prompt": " "}', "not empty"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"instruction": "Add.", "input": 3}', "`input` must be text"),
        ('{"messages": "Hi"}', "list of messages"),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "no message from the user"),
        ('{"messages": [{"role": "user", "content": 3}]}', "should be text"),
        ('{"conversations": [{"from": "alien", "value": "Hi"}]}', "'alien' is none of"),
    ],
)
def test_a_bad_row_is_reported_before_any_work(line, message, language, tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", QUESTIONS)
    path.write_text(f"{path.read_text()}\n{line}\n")
    error = refusal(capsys, language.path, tmp_path / "out", data=path)
    assert "a.jsonl, line 11" in error
    assert message in error
    assert not (tmp_path / "out").exists()


def test_too_little_data(tmp_path):
    with pytest.raises(ForerunError, match="too little data: 3 different prompts"):
        read_data([write_rows(tmp_path / "a.jsonl", QUESTIONS[:3] * 9)], TEMPLATE)


def test_held_out_rows_are_never_learnt_from(tiny):
    rows = [Script(str(number)) for number in range(40)]
    scripts = PromptSource(rows, Tokenizer(Repository(tiny)), seed=0, most_held_out=24)
    held_out = {scripts[index].prompt for index in scripts.held_out}
    learnt = {str(scripts[index].prompt) for index in range(500) if index not in scripts.held_out}
    assert len(held_out) == 3
    assert learnt & {row.prompt for row in rows} == {row.prompt for row in rows} - held_out
    assert len(learnt) > 100


@pytest.mark.parametrize("has_template", [True, False])
def test_the_model_answers_the_rows_and_then_its_own(
    has_template, language, tmp_path, monkeypatch, capsys
):
    model = shutil.copytree(language.path, tmp_path / "model")
    if not has_template:
        (model / "chat_template.jinja").unlink()
    tokenizer, texts, save = Tokenizer(Repository(str(model))), [], Features.save

    def watched(features, index, transcript):
        texts.append(tokenizer.decode(transcript.tokens.tolist()))
        save(features, index, transcript)

    monkeypatch.setattr(Features, "save", watched)
    rows = [*QUESTIONS, "Start" + " long" * 500 + " end."]
    train(model, tmp_path / "out", data=write_rows(tmp_path / "a.jsonl", rows), steps=2)
    assert sum("Was ist" in text or "long end." in text for text in texts) == 1 + 9 * 4
    assert len(texts) == 48
    assert all(text.startswith("<|start|>user\n") == has_template for text in texts)
    assert "too little data for the run" in capsys.readouterr().out
