import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, trainers

from forerun.checkpoints import text_windows
from forerun.checkpoints.gguf.tokenizer import _GPT4O, _LLAMA3
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.text_encoders import PipelineEncoder
from forerun.checkpoints.tokenizer import Tokenizer, TooManyTokens
from forerun.errors import RequestError

BITS = [*" \n1aA語🙂=/.", "12", " red", "Blue", "'s", "e\u0301", "<s>", "<r>"]
KINDS = ["llama 3", "cased", "digits from the right", "one word", "unigram"]


def runs(seed, lengths):
    rng, gaps = random.Random(seed), ["", "", "", "a b"]
    return "".join(rng.choice(BITS) * rng.choice(lengths) + rng.choice(gaps) for _ in range(40))


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """Our tokenizer and the library's, which takes a text whole."""
    kind, options = request.param, {"vocab_size": 500, "show_progress": False}
    core = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "unigram":
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    elif kind == "one word":
        core.normalizer, core.decoder = normalizers.Prepend(" "), decoders.Fuse()
    else:
        patterns = {"llama 3": _LLAMA3, "cased": _GPT4O}
        pattern = Regex(patterns.get(kind, r"\d{1,3}(?=(?:\d{3})*\b)|\s+"))
        core.normalizer, core.decoder = normalizers.NFC(), decoders.ByteLevel()
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(pattern, "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    core.train_from_iterator([runs(seed, [1, 2, 9]) for seed in range(20)], trainer(**options))
    core.add_special_tokens(["<s>", AddedToken("<r>", lstrip=True, rstrip=True)])
    folder = tmp_path_factory.mktemp("windows")
    core.save(str(folder / "tokenizer.json"))
    return Tokenizer(Repository(str(folder))), tokenizers.Tokenizer.from_str(core.to_str())


def test_windows_give_the_ids_of_the_whole_text(pair, monkeypatch):
    monkeypatch.setattr(text_windows, "WINDOW", 1500)
    ours, theirs = pair
    for seed in range(8):
        text = runs(seed, [1, 1, 2, 7, 333, 2501])
        whole = theirs.encode(text).ids
        assert ours.encode(text) == whole
        assert len(list(ours.encode_in_chunks(text))) > 1
        assert ours.encode(text, last=40) == whole[-40:]
        assert ours.decode(whole) == theirs.decode(whole, skip_special_tokens=False)


@pytest.mark.parametrize("character", "a1語🙂")
def test_one_character_repeated(tiny, character):
    text = "x" + character * 150_001
    theirs = tokenizers.Tokenizer.from_file(f"{tiny}/tokenizer.json")
    assert Tokenizer(Repository(tiny)).encode(text) == theirs.encode(text).ids


def test_literal_ranges_hold_in_every_window(tiny):
    ours = Tokenizer(Repository(tiny))
    turn, part = (
        "<|start|>red<|end|> blue",
        ours.encode("<|start|>red<|end|> blue", False, [(9, 24)]),
    )
    literal = [(at + 9, at + 24) for at in range(0, 2000 * len(turn), len(turn))]
    assert 0 not in part
    assert ours.encode(turn * 2000, False, literal) == part * 2000
    assert len(ours.find_markers(turn * 2000)) == 4000


def test_a_limit_stops_early_and_only_past_it(tiny):
    ours, text = Tokenizer(Repository(tiny)), "red green " * 5000
    ids = ours.encode(text)
    assert ours.encode(text, limit=len(ids)) == ids
    with pytest.raises(TooManyTokens, match=f"has {len(ids):,} tokens"):
        ours.encode(text, limit=len(ids) - 1)
    # Neither reads as far as the fault.
    with pytest.raises(TooManyTokens, match="at least"):
        ours.encode(text * 2 + "\ud800", limit=100)
    assert ours.encode("\ud800" + text, last=100) == ids[-100:]
    with pytest.raises(RequestError, match="surrogate at character 50000"):
        ours.encode(text + "\ud800")


def test_a_run_of_blanks_has_a_limit(tiny):
    ours, text = Tokenizer(Repository(tiny)), "red" + " " * 131_000 + "red " * 9000
    assert (
        ours.encode(text)
        == tokenizers.Tokenizer.from_file(f"{tiny}/tokenizer.json").encode(text).ids
    )
    with pytest.raises(RequestError, match=r"run of blanks .* limit is 131,072 characters"):
        ours.encode(" " * 200_000)


def test_the_library_is_never_handed_much_more_than_a_window(tiny, monkeypatch):
    sizes, encode = [], PipelineEncoder.encode

    def measured(self, text, literal):
        sizes.append(len(text))
        return encode(self, text, literal)

    monkeypatch.setattr(PipelineEncoder, "encode", measured)
    Tokenizer(Repository(tiny)).encode("1234567, " * 10_000 + "a" * 90_000)
    assert max(sizes) < 20_000
