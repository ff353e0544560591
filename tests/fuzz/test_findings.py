"""Inputs of the kinds that can crash a parser, or take it too long."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from forerun.chat.text_cursor import TextCursor
from forerun.checkpoints.pickles import open_pickle
from forerun.errors import ForerunError
from fuzz.layouts import describe_folder
from fuzz.seeds import Seeds
from fuzz.targets import Targets


@pytest.fixture
def targets(language, tmp_path):
    return Targets(Path(language.path), tmp_path)


def changed(document, path, value):
    *parents, last = path.split("/")
    holder = document
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2**24}, "num_hidden_layers must be"),
        ({"hidden_size": 2**24}, "too large to be a model"),
        ({"model_type": "mixtral", "num_local_experts": 2**24}, "too large to be a model"),
        ({"num_attention_heads": 2**24}, r"q_proj of \[268435456, 64\], too large"),
        ({"num_attention_heads": 2048, "head_dim": None}, "head_dim must be"),
        ({"model_type": "gpt2", "n_embd": 32, "n_head": 255}, "no multiple of its 255 heads"),
        ({"model_type": "gpt2", "n_embd": 32, "n_head": 3}, "no multiple of its 3 heads"),
        ({"model_type": "gpt2", "n_layer": 65536}, "65536 layers; the most is 4096"),
        ({"model_type": "opt", "num_attention_heads": 3}, "no multiple of its 3 heads"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be"),
    ],
)
def test_absurd_configs(targets, language, changes, message):
    files = describe_folder(language.path)
    with pytest.raises(ForerunError, match=message):
        targets.model(changed(files, "config.json", files["config.json"] | changes))


@pytest.mark.parametrize("shard", ["a\0", "a" * 5000, "\ud800", "\x1b[2J"], ids=len)
def test_a_shard_with_an_impossible_name(targets, language, shard):
    files = describe_folder(language.path)
    del files["model.safetensors"]
    with pytest.raises(ForerunError, match=r"which cannot be one|has no aaa"):
        targets.model(changed(files, "model.safetensors.index.json", {"weight_map": {"a": shard}}))


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("tokenizer", "tokenizer_config.json/bos_token", {"a": 1}, "a special token is"),
        # The library takes these files, and then fails or panics on a text.
        ("tokenizer", "tokenizer.json/post_processor/special_tokens", {}, "is damaged"),
        (
            "tokenizer",
            "tokenizer.json/model",
            {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"},
            "is damaged",
        ),
        ("heads", "config.json/n_predict", 2**24, "n_predict must be"),
    ],
)
def test_one_wrong_value(targets, language, tmp_path, name, path, value, message):
    seed = json.loads(getattr(Seeds(language, tmp_path), name)()[-1])
    with pytest.raises(ForerunError, match=message):
        getattr(targets, name)(changed(seed, path, value))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("pickle", b"\x80\x02}r\xff\xff\xff\x0f.", "more objects than it holds"),
        ("pickle", b"\x80\x05\x96\x00\x00\x00\x10\x00\x00\x00\x00.", "expected 268435456 bytes"),
        ("yaml_config", b"enforce-eager: !!bool x", "line 1: enforce_eager must be"),
        ("yaml_config", b"rope-scaling: {a: !!timestamp x}", "line 1: rope_scaling holds"),
        ("yaml_config", b"rope-scaling: '" + b"[" * 5000 + b"'", "line 1: rope_scaling must be"),
        ("yaml_config", b"model: [[a]]", "line 1: model must be text"),
        ("yaml_config", b"[a]: b", "line 1: An option's name"),
        ("yaml_config", b"allowed-origins: '" + b"[" * 5000 + b"'", "not a valid JSON list"),
        ("chat_template", b"{% break %}", "not a valid Jinja template"),
        ("chat_template", b"{{" + b"(" * 2000, "not a valid Jinja template"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bytes(targets, name, data, message):
    with pytest.raises(ForerunError, match=message):
        getattr(targets, name)(data)


def test_a_pickle_whose_dictionaries_share_their_contents_is_read_once(tmp_path):
    nested = {"leaf": torch.ones(1)}
    for _ in range(12):
        nested = {"a": nested, "b": nested}
    torch.save(nested, tmp_path / "weights.bin", pickle_protocol=pickle.DEFAULT_PROTOCOL)
    assert list(open_pickle(tmp_path / "weights.bin")) == ["a." * 12 + "leaf"]


def test_damage_inside_a_compressed_tensor(targets, tmp_path):
    torch.save({"a": torch.arange(999.0)}, tmp_path / "whole.zip")
    shutil.unpack_archive(tmp_path / "whole.zip", tmp_path)
    path = Path(shutil.make_archive(tmp_path / "small", "zip", tmp_path, "whole"))
    with zipfile.ZipFile(path) as archive:
        start = archive.getinfo("whole/data/0").header_offset
    data = bytearray(path.read_bytes())
    data[start + 500] ^= 0xFF
    with pytest.raises(ForerunError, match="damaged"):
        targets.pickle(bytes(data))


@pytest.mark.parametrize(
    ("mode", "start"),
    [(0, "<tool_call>{"), (0, '<tool_call>{"'), (0, "<tool_call>a"), (2, "[TOOL_CALLS][")],
)
def test_false_starts_of_calls_are_read_in_linear_time(targets, monkeypatch, mode, start):
    passed = []

    def note(cursor, name, value):
        if name == "at":
            passed[-1] += abs(value - vars(cursor).get("at", 0))
        vars(cursor)[name] = value

    monkeypatch.setattr(TextCursor, "__setattr__", note)
    for text in (start * 100, start * 400):
        passed.append(0)
        assert targets.tool_calls(bytes([mode]) + text.encode()) == ("", text, [])
    assert passed[1] < 5 * passed[0]


def test_streamed_arguments_that_stop_being_json_end_there_however_they_are_cut(targets):
    text = b'<tool_call>\n{"name": "say", "arguments": {"a": 12<think>}}'
    assert targets.tool_calls(b"\x04" + text) == ("", "", [["say", '{"a": 12']])
