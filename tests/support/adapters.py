"""Random LoRA adapters, written by peft, which is also their oracle."""

import copy
import warnings

import numpy as np
import peft
import torch

from forerun import LoRARequest
from support.runs import greedy, random_prompt

TOKENS = random_prompt(24)["prompt_token_ids"]


def write_adapter(folder, base, seed=0, size=0.1, safe_serialization=True, **settings):
    """Saves an adapter for a model of transformers, and returns that model with the adapter."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(copy.deepcopy(base), config)
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.data.normal_(0, size)
        model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model.eval()


def request_for(folder):
    return LoRARequest("adapter", 1, str(folder))


def our_scores(llm, folder, tokens=TOKENS):
    """The logprob of each token but the first."""
    params, wanted = greedy(max_tokens=1, prompt_logprobs=0), folder and request_for(folder)
    [output] = llm.generate([tokens], params, lora_request=wanted, use_tqdm=False)
    return np.array(
        [top[t].logprob for top, t in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)]
    )


@torch.no_grad()
def oracle_scores(oracle, tokens=TOKENS):
    logprobs = oracle(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def assert_as_peft(llm, folder, oracle, atol=5e-4):
    expected = oracle_scores(oracle)
    np.testing.assert_allclose(our_scores(llm, folder), expected, atol=atol, rtol=0)
    assert np.abs(our_scores(llm, None) - expected).max() > 20 * atol
