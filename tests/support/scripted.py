"""A served model that writes what a test tells it to, as far as any grammar lets it."""

from contextlib import contextmanager

import numpy as np
import transformers

from support.models import write_llama
from support.runs import use_free_rows
from support.servers import serve_thread


def write_tagged_llama(folder):
    """Its tags are tokens, as in Qwen's vocabulary (plain) and Llama's and Mistral's (special)."""
    write_llama(folder, vocab_size=320, num_hidden_layers=1, max_position_embeddings=2048)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@contextmanager
def serve_scripted(model, **options):
    """`endpoint.script(*texts)` sets the next answers. The last one is repeated."""
    with serve_thread(model, min_chunk_interval=0, **options) as endpoint:
        engine = endpoint._engine = endpoint.engine
        use_free_rows(endpoint)
        backend, add, scripts, tokens = engine.runner.backend, engine.add, [], []
        sample = backend.sample

        def script(*texts):
            scripts[:] = [
                [*engine.input_processor.tokenizer.encode(text, False), 0] for text in texts
            ]

        def add_with_script(request):
            tokens[:] = scripts.pop(0) if scripts[1:] else scripts[0]
            add(request)

        def steered(logits, metadata, count=1):
            logits = np.array(logits)
            logits[tokens[metadata.position : metadata.position + 1]] += 100
            return sample(logits, metadata, count)

        engine.add, backend.sample, endpoint.script = add_with_script, steered, script
        endpoint.turnstile.allow()
        yield endpoint
