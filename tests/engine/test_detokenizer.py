import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import SamplingParams
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.detokenizer import Detokenizer
from support.models import VOCAB_SIZE


def streamed(tokenizer, prompt, tokens, **options):
    detokenizer = Detokenizer(tokenizer, SamplingParams(**options), prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(Repository(tiny)), transformers.AutoTokenizer.from_pretrained(tiny)


def saved(folder, core):
    core.add_special_tokens(["<a>", "<b>"])
    core.save(str(folder / "tokenizer.json"))
    return Tokenizer(Repository(str(folder)))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """As Llama 2's: a mark for spaces, a stripped first space, and bytes for rare characters."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257, "▁a": 258}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    parts = tokenizers.decoders
    core.decoder = parts.Sequence(
        [parts.Replace("▁", " "), parts.ByteFallback(), parts.Fuse(), parts.Strip(" ", 1, 0)]
    )
    return saved(tmp_path_factory.mktemp("pieces"), core)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(tokens=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=30), skips=st.booleans())
def test_any_tokens_stream_as_transformers_decodes_them(byte_level, tokens, skips):
    ours, theirs = byte_level
    pieces = streamed(ours, ours.encode("red"), tokens, skip_special_tokens=skips)
    assert "".join(pieces) == theirs.decode(tokens, skip_special_tokens=skips)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(prompt=st.text("a é語🙂", min_size=1), text=st.text("a é語🙂\n"))
def test_characters_of_several_tokens_arrive_whole(byte_level, sentence_piece, prompt, text):
    for tokenizer in (byte_level[0], sentence_piece):
        pieces = streamed(tokenizer, tokenizer.encode(prompt), tokenizer.encode(text))
        assert "".join(pieces) == text


def test_spaces_between_special_tokens(tmp_path):
    tokenizer = saved(tmp_path, tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0}, "x")))
    for spaces, text in [(True, " <a> <b> x"), (False, " <a><b> x")]:
        options = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
        assert "".join(streamed(tokenizer, [0], [1, 2, 0], **options)) == text
