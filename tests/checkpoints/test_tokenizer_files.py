import json
import subprocess
import sys

import gguf
import pytest
import tokenizers
import transformers

from forerun.checkpoints.gguf.tokenizer import end_of_text_ids
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.errors import ModelError
from support.architectures import edit_json
from support.gguf_files import finish, write_gguf
from support.models import CHAT_TEMPLATE, CYCLE, SMOL, write_tokenizer
from support.runs import shared_path

TEXTS = [CYCLE, "Hello, world!", "it's  1234\n\n\ttabs", "naïve 日本語 🙂", "a b  c   d ", ""]
MESSAGES = [{"role": "user", "content": "red green"}, {"role": "assistant", "content": "blue"}]


def ours(name):
    return Tokenizer(Repository(str(name)))


def assert_same_as_transformers(name, loader=transformers.AutoTokenizer):
    tokenizer, theirs = ours(name), loader.from_pretrained(name)
    for text in [*TEXTS, " leading", f"one{theirs.eos_token}two {theirs.eos_token} three"]:
        assert tokenizer.encode(text) == theirs.encode(text)
        assert tokenizer.decode(theirs.encode(text)) == theirs.decode(theirs.encode(text))
    assert tokenizer.vocabulary == theirs.get_vocab()
    assert tokenizer.eos_token_id == theirs.eos_token_id
    prompt = tokenizer.chat_template.render(MESSAGES)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert tokenizer.encode(prompt, add_special_tokens=False) == expected


def test_tokenizer_json_gives_the_ids_and_chat_prompts_of_transformers():
    # AutoTokenizer drops this file's rule that digits stand alone, so it cuts "  1" otherwise.
    assert_same_as_transformers(SMOL, transformers.PreTrainedTokenizerFast)
    tokenizer = ours(SMOL)
    assert tokenizer.as_transformers().encode("a  1") == tokenizer.encode("a  1")


def test_vocab_json_with_merges_as_opt_has_them(tmp_path):
    write_tokenizer(tmp_path / "whole")
    model = json.loads((tmp_path / "whole/tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "config.json").write_text('{"model_type": "opt"}')
    config = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|end|>")
    config |= {"add_bos_token": True, "chat_template": CHAT_TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"has no merges\.txt"):
        ours(tmp_path)

    (tmp_path / "merges.txt").write_text(
        "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    )
    assert_same_as_transformers(tmp_path)
    assert ours(tmp_path).encode(CYCLE) == [0, *ours(tmp_path / "whole").encode(CYCLE)]

    expected = ours(tmp_path).encode(CYCLE)
    for path in [*tmp_path.glob("*.json"), tmp_path / "merges.txt"]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")  # as Notepad saves it
    assert ours(tmp_path).encode(CYCLE) == expected


@pytest.mark.parametrize("in_json", [True, False])
@pytest.mark.parametrize("bos", [True, False, None])
@pytest.mark.parametrize("eos", [True, False, None])
def test_the_config_says_whether_bos_and_eos_are_added(tiny, tmp_path, in_json, bos, eos):
    core = tokenizers.Tokenizer.from_file(f"{tiny}/tokenizer.json")
    red = core.encode("red").ids
    if in_json:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "<|start|> $A <|end|>", None, [("<|start|>", 1), ("<|end|>", 0)]
        )
    core.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": {"content": "<|start|>", "__type": "AddedToken"}, "eos_token": "<|end|>"}
    said = {"add_bos_token": bos, "add_eos_token": eos}
    config |= {key: value for key, value in said.items() if value is not None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    opening = [1] * (in_json if bos is None else bos)
    closing = [0] * (in_json if eos is None else eos)

    tokenizer = ours(tmp_path)
    assert tokenizer.encode("red") == opening + red + closing
    assert tokenizer.as_transformers().encode("red") == opening + red + closing
    assert tokenizer.encode("<|start|>red") == [1, *red, *closing]
    assert tokenizer.encode("red", add_special_tokens=False) == red


def test_deepseek_coder_starts_with_bos():
    folder = shared_path("data/configs/deepseek-coder-33b")
    tokenizer, theirs = ours(folder), tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in TEXTS:
        assert tokenizer.encode(text) == [32013, *theirs.encode(text).ids]


@pytest.mark.parametrize(
    ("control", "normal", "named", "ends"),
    [
        (
            "<|end_of_text|> <|eot_id|> <|eom_id|> <|x|>",
            "",
            {},
            "<|end_of_text|> <|eot_id|> <|eom_id|>",
        ),
        ("<eos> <bos>", "<end_of_turn> </s>", {}, "<eos> <end_of_turn>"),
        ("</s> <a> <b> <c>", "", {"eot": "<a>", "eom": "<c>"}, "</s> <a> <c>"),
        ("<|end|> <|return|> <|call|>", "", {"eos": "<|return|>"}, "<|return|> <|call|>"),
    ],
)
def test_the_tokens_that_end_generation_in_a_gguf_file(tmp_path, control, normal, named, ends):
    tokens, kinds = [*control.split(), *normal.split(), "a", "b", "ab"], gguf.TokenType
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if t in control.split() else kinds.NORMAL for t in tokens]
    )
    writer.add_token_merges(["a b"])
    for role, token in named.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", tokens.index(token))
    finish(writer)
    repository = Repository(str(tmp_path / "a.gguf"))
    ids = end_of_text_ids(repository.gguf.metadata)
    assert [tokens[index] for index in ids] == ends.split()
    assert Tokenizer(repository).encode(ends.replace(" ", "")) == ids


def test_tokens_that_hold_part_of_a_character_have_its_bytes(tiny):
    tokenizer, text = ours(tiny), "red é 語🙂\ufffd<|end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    write_tokenizer(tmp_path)
    size = len(ours(tmp_path).vocabulary)
    added = {str(size): {"content": "<|tool|>", "special": True, "normalized": False}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    assert ours(tmp_path).encode("<|tool|>") == [size]
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("filename", "template"),
    [
        ("tokenizer_config.json", "X"),
        (
            "tokenizer_config.json",
            [{"name": "rag", "template": "Y"}, {"name": "default", "template": "X"}],
        ),
        ("chat_template.json", "X"),
    ],
)
def test_a_template_is_found_in_its_other_places(tmp_path, filename, template):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / filename).write_text(json.dumps({"chat_template": template}))
    assert ours(tmp_path).chat_template.render(MESSAGES) == "X"


def test_a_template_for_tools_is_kept_beside_the_default(tiny, tmp_path):
    templates = [{"name": "default", "template": "X"}, {"name": "tool_use", "template": "Y"}]
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template=templates)
    packed = write_gguf(tiny, tmp_path / "a.gguf", amend=lambda it: it.add_chat_template(templates))
    for tokenizer in (ours(tmp_path), ours(packed)):
        assert tokenizer.chat_template.render(MESSAGES) == "X"
        assert tokenizer.chat_template.for_tools().render(MESSAGES) == "Y"
        assert tokenizer.as_transformers().get_chat_template(tools=[{}]) == "Y"


@pytest.mark.parametrize("filename", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ("{", "damaged|Could not read"),
        ("version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ],
)
def test_a_bad_file_is_named(tmp_path, filename, contents, complaint):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (tmp_path / filename).write_text(contents)
    with pytest.raises(ModelError, match=complaint):
        ours(tmp_path)


def test_the_usual_path_imports_neither_transformers_nor_torch(tiny):
    script = "import sys, forerun; forerun.LLM(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny], text=True)
    assert "forerun.checkpoints.tokenizer" in modules.split()
    assert not {"transformers", "torch", "gguf"} & set(modules.split())


def test_settings_left_over_from_training_do_not_change_the_ids(tiny, tmp_path):
    text = "red green blue pink " * 20
    core = tokenizers.Tokenizer.from_file(f"{tiny}/tokenizer.json")
    wanted = core.encode(text).ids
    core.enable_truncation(8)
    core.enable_padding(length=500)
    core.model.dropout = 0.5
    core.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(Repository(str(tmp_path))).encode(text) == wanted
