import numpy as np
import pytest
import transformers

from forerun import LLM
from support.models import write_llama
from support.runs import plain, use_free_rows
from support.scripted import write_tagged_llama
from support.tool_templates import SPECIAL


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    return write_tagged_llama(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="session")
def llm(tagged):
    return plain(tagged)


@pytest.fixture(scope="session", params=["tags as tokens", "tags as text"])
def steered(request, tmp_path_factory):
    """`script(text)` makes that text the answer, as far as a grammar or a budget allows."""
    folder = tmp_path_factory.mktemp("steered")
    sizes = {"vocab_size": 352, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_llama(folder, **sizes))
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})  # gpt-oss goes on after <|end|>
    tokenizer.add_tokens(SPECIAL if "tokens" in request.param else [], special_tokens=True)
    tokenizer.save_pretrained(folder)
    end = tokenizer.eos_token_id
    for name in ("config.json", "generation_config.json"):
        path = folder / name
        path.write_text(path.read_text().replace('"eos_token_id": 0', f'"eos_token_id": {end}'))
    llm = use_free_rows(LLM(str(folder)))
    backend, sample = llm._engine.runner.backend, llm._engine.runner.backend.sample

    def script(text):
        wanted = [*llm._engine.tokenizer.encode(text, False), *[end] * 2000]
        boosts = 100 * np.eye(352, dtype=np.float32)[wanted]
        backend.sample = lambda logits, at, *rest: sample(logits + boosts[at.position], at, *rest)

    llm.script = script
    return llm
