"""The families' chat templates and GGUF pre-tokenizers, against transformers."""

import json

import pytest
import tokenizers
import transformers

from forerun.checkpoints.gguf.tokenizer import read_tokenizer
from forerun.checkpoints.settings import Settings
from forerun.errors import RequestError
from support.architectures import edit_json
from support.models import write_llama
from support.runs import greedy, plain, shared_path

TEMPLATES = ["Qwen3.5-0.8B", "Qwen3.5-4B", "Qwen3.8-27B", "LFM2-8B-A1B", "LFM2.5-1.2B-Instruct"]
TEMPLATES += ["GLM-4.7-Flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Où?", "parameters": CITY}}
]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
QUESTION = [{"role": "user", "content": "Is it cold in Zürich?"}]
CONVERSATIONS = [
    (QUESTION, None, {}),
    (QUESTION, TOOLS, {}),
    (QUESTION, None, {"enable_thinking": True}),
    (QUESTION, None, {"enable_thinking": False}),
    (
        [
            {"role": "system", "content": "Be brief."},
            *QUESTION,
            {"role": "assistant", "content": "Yes.", "reasoning_content": "It is winter."},
            {"role": "user", "content": "And in Rome?"},
        ],
        None,
        {},
    ),
    (
        [
            *QUESTION,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "-3"},
        ],
        TOOLS,
        {},
    ),
]
TEXT = "I'VE 12345 cafe\u0301s, q\u0301!\u0301 नमस्ते दुनिया สวัสดี  \n\n x \t/path/to;\r\n🦙's"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_template_gives_the_prompt_of_transformers(tmp_path, name):
    template = shared_path(f"data/configs/{name}/chat_template.jinja").read_text()
    model = write_llama(tmp_path, max_position_embeddings=4096, num_hidden_layers=1)
    (tmp_path / "chat_template.jinja").write_text(template)
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<|start|>")
    llm, oracle = plain(model), transformers.AutoTokenizer.from_pretrained(model)
    # A template that would drop past calls, as LFM's do, is given them as text.
    conversations = CONVERSATIONS if "tool_calls" in template else CONVERSATIONS[:-1]
    for messages, tools, options in conversations:
        expected = oracle.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False, **options
        )
        [output] = llm.chat(
            messages,
            greedy(max_tokens=1),
            tools=tools,
            chat_template_kwargs=options,
            use_tqdm=False,
        )
        assert oracle.decode(output.prompt_token_ids) == expected

    image = {"type": "image_url", "image_url": {"url": "picture.png"}}
    with pytest.raises(RequestError, match="image"):
        llm.chat([{"role": "user", "content": [image]}], use_tqdm=False)


def test_qwen3_5s_words_are_cut_as_transformers_cuts_them():
    # Trained on uncut text, its merges would cross any border that a pattern failed to draw.
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([TEXT, *TEXT.split()], trainer)
    model = json.loads(core.to_str())["model"]
    vocabulary, merges = model["vocab"], list(map(tuple, model["merges"]))

    def encoded(pre):
        own = {"model": "gpt2", "pre": pre, "tokens": sorted(vocabulary, key=vocabulary.get)}
        own["merges"] = [" ".join(merge) for merge in merges]
        metadata = Settings("a", {f"tokenizer.ggml.{key}": value for key, value in own.items()})
        return read_tokenizer(metadata)[0].encode(TEXT).ids

    expected = transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=merges).encode(TEXT)
    assert encoded("qwen35") == expected != encoded("qwen2")
