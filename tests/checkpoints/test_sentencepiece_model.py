import json
import random
from pathlib import Path

import gguf
import pytest
import sentencepiece

from forerun import SamplingParams
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.detokenizer import Detokenizer
from support.gguf_files import finish
from support.runs import shared_path

BITS = [
    *" \n\t1,.é語🙂\uff46\u00a0",
    "  ",
    " " * 9,
    "\r\n",
    "2024",
    "import",
    "token",
    "aaaa",
    "<b>",
]
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
KINDS = {
    "llama": LLAMA,
    "no prefix": LLAMA | {"add_dummy_prefix": False},
    "user-defined": LLAMA | {"user_defined_symbols": ["<b>", "1", "▁▁", "\n", "<tool>"]},
    "normalizing": {"model_type": "bpe", "user_defined_symbols": ["<tool>"]},
    "unigram": {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<tool>"]},
}


def varied_texts(*more):
    choose = random.Random(0).choices
    return ["".join(choose([*BITS, *more], k=size % 12)) for size in range(300)]


def trained(folder, options, **config):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(json.__file__).read_text().splitlines()),
        model_prefix=folder / "tokenizer",
        vocab_size=600,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def ours(path):
    return Tokenizer(Repository(str(path)))


@pytest.mark.parametrize("kind", KINDS)
def test_tokenizer_model_gives_the_ids_of_sentencepiece(tmp_path, kind):
    theirs = trained(tmp_path, KINDS[kind])
    tokenizer, texts = ours(tmp_path), varied_texts("<tool>")
    for text in [*texts, "".join(texts) * 8]:
        ids = theirs.encode(text)
        assert tokenizer.encode(text) == [1, *ids]
        if theirs.unk_id() not in ids:
            assert tokenizer.decode(ids) == theirs.decode(ids)


def test_yi():
    folder = shared_path("data/configs/Yi-6B-Chat")
    tokenizer = ours(folder)
    theirs = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")
    as_transformers = tokenizer.as_transformers()
    for text in ["Hello world", *varied_texts("<|im_start|>", "<|im_end|>", "-->", "<fim_prefix>")]:
        ids = theirs.encode(text)
        assert tokenizer.encode(text) == ids == as_transformers.encode(text)
        assert tokenizer.decode(ids) == text
    # Datastores hold this.
    assert tokenizer.fingerprint.startswith("6f9dae3028efd94fc446f090e6c3a96b")


@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"legacy": False}])
def test_text_after_a_special_token_has_the_dummy_prefix_unless_legacy_is_off(tmp_path, config):
    theirs = trained(tmp_path, LLAMA, **config)
    (tmp_path / "added_tokens.json").write_text('{"[PAD]": 600}')
    first, second = theirs.encode("import "), theirs.encode(" the")
    if config.get("legacy") is False:
        second = theirs.encode("the")  # the prefix stands for the text's own space
    assert ours(tmp_path).encode("import </s> the[PAD]") == [1, *first, 2, *second, 600]


@pytest.mark.parametrize("kind", ["user-defined", "unigram"])
def test_a_users_markers_stay_text(tmp_path, kind):
    theirs = trained(tmp_path, KINDS[kind])
    tokenizer, tool = ours(tmp_path), theirs.piece_to_id("<tool>")
    assert tokenizer.markers == {"<unk>", "<s>", "</s>", "<tool>"}
    assert tokenizer.encode("<s>a</s><unk>", False, [(3, 13)]) == [1, *theirs.encode("a</s><unk>")]
    text = "a<tool>b<tool>c"
    ids = tokenizer.encode(text, False, tokenizer.find_markers(text)[:1])
    assert ids.count(tool) == 1
    assert theirs.decode(ids[: ids.index(tool)]) == "a<tool>b"
    assert theirs.decode(ids) == text


@pytest.mark.parametrize("kind", ["llama", "no prefix"])
def test_an_answer_streams_with_its_spaces(tmp_path, kind):
    theirs = trained(tmp_path, KINDS[kind])
    tokenizer, text = ours(tmp_path), " the  語 import\n"
    prompt = theirs.encode("import")
    answer = theirs.encode("import" + text)[len(prompt) :]
    detokenizer = Detokenizer(tokenizer, SamplingParams(), prompt)
    assert "".join(map(detokenizer.push, answer)) == text
    assert b"".join(map(tokenizer.token_bytes, answer)) == text.encode()


@pytest.mark.parametrize("kind", ["llama", "no prefix"])
def test_a_gguf_vocabulary_cuts_text_as_sentencepiece_does(tmp_path, kind):
    theirs = trained(tmp_path, KINDS[kind])
    ids, kinds = range(theirs.vocab_size()), gguf.TokenType
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(map(theirs.id_to_piece, ids)))
    writer.add_token_scores(list(map(theirs.get_score, ids)))
    writer.add_token_types([kinds.CONTROL] * 3 + [kinds.BYTE] * 256 + [kinds.NORMAL] * 341)
    writer.add_add_space_prefix(kind == "llama")
    finish(writer)
    tokenizer = ours(tmp_path / "a.gguf")
    for text in varied_texts():
        ids = theirs.encode(text)
        assert tokenizer.encode(f"{text}</s>{text}") == [1, *ids, 2, *ids]
        assert tokenizer.decode(ids) == text
    assert tokenizer.encode("a</s>", False, [(0, 5)]) == theirs.encode("a</s>")
