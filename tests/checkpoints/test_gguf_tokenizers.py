"""The GGUF tokenizers of Gemma 4 and Granite against the pipelines of their originals."""

import json

import gguf
import tokenizers
import transformers
from tokenizers import pre_tokenizers

from forerun.checkpoints.gguf.tokenizer import end_of_text_ids
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from support.gguf_files import finish

CORPUS = "the quick  brown fox\n\n\tjumps over 1234 lazy dogs, and it's 12 of them\n"
TEXTS = [CORPUS, " the  fox", "naïve 日本語 🙂", "a\n\n\nb   ", "x1234 12", ""]


def learnt(pre_tokenizer, text, **options):
    """The tokens and merges of a small BPE."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, **options)
    core.train_from_iterator([text], trainer)
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(tuple, model["merges"]))


def write_vocabulary(path, kind, pre, tokens, merges, controls):
    writer, types = gguf.GGUFWriter(path, "llama"), gguf.TokenType
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([types.CONTROL if t in controls else types.NORMAL for t in tokens])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(2)
    writer.add_add_bos_token(False)
    finish(writer)
    return Repository(str(path))


def test_gemma_4(tmp_path):
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
    words = pre_tokenizers.Metaspace(prepend_scheme="never")
    pieces, merges = learnt(words, CORPUS)
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    theirs = transformers.GemmaTokenizer({t: at for at, t in enumerate(tokens)}, merges)
    theirs.add_tokens(controls, special_tokens=True)
    repository = write_vocabulary(tmp_path / "a.gguf", "gemma4", "x", tokens, merges, controls)
    ours = Tokenizer(repository)
    for text in [*TEXTS, "<|turn>the fox <turn|>\n"]:
        expected = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text) == [tokens.index("<bos>"), *expected]
    assert ours.decode(ours.encode(TEXTS[2] + TEXTS[1], False)) == TEXTS[2] + TEXTS[1]
    assert [tokens[at] for at in end_of_text_ids(repository.gguf.metadata)] == ["<eos>", "<turn|>"]


def test_granite_cuts_numbers_into_digits(tmp_path):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens, merges = learnt(to_bytes, CORPUS, initial_alphabet=to_bytes.alphabet())
    assert "12" in tokens
    vocabulary = {token: at for at, token in enumerate(tokens)}
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), to_bytes])
    ours = Tokenizer(write_vocabulary(tmp_path / "a.gguf", "gpt2", "refact", tokens, merges, []))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text).ids
