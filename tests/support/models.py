"""Tiny random models on disk, written by transformers, which is also the tests' oracle."""

from pathlib import Path

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CYCLE = "red green blue pink " * 8
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 300


def write_tokenizer(folder: Path, text=CYCLE + "the quick brown fox jumps over a lazy dog " * 4):
    """Byte-level BPE in which each colour of CYCLE is one token. Id 0 ends a text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([text], trainer)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(folder)


def write_llama(folder: Path, seed=0, dtype=torch.float32, shard_size="1GB", **overrides) -> str:
    """Sizes are odd on purpose, so that every kernel meets a ragged edge."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 136,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": 0,
    }
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # gains of one and biases of zero would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return str(folder)


def load_oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def oracle_logits(oracle, tokens):
    with torch.no_grad():
        return oracle(torch.tensor([list(tokens)])).logits[0].numpy()
