"""What an installed copy must do. It uses each dependency, and prints what it got as JSON.

usage: main_job.py MODEL DRAFTER DATASTORE GGUF_FILE SENTENCEPIECE_MODEL
"""

import json
import sys

from forerun import LLM, SamplingParams, StructuredOutputsParams

PROMPT = "red green blue pink " * 3
GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)


def answer(llm, params=GREEDY):
    return llm.generate(PROMPT, params)[0].outputs[0]


def main_job(model, drafter, datastore, gguf_file, pieces):
    def load(name=model, **options):
        return LLM(name, dtype="float32", threads=1, **options)

    llm = load(speculative_model=drafter, num_speculative_tokens=3, datastore=datastore)
    drafted = answer(llm)
    assert drafted.spec_decode_metrics.num_accepted_draft_tokens > 0
    schema = StructuredOutputsParams(json={"enum": ["red", "blue"]})
    structured = answer(llm, SamplingParams(temperature=0, structured_outputs=schema))
    assert json.loads(structured.text) in ("red", "blue")
    assert len(answer(LLM(model, quantization="int4", threads=1)).token_ids) == 16
    chat = llm.chat([{"role": "user", "content": "red"}], GREEDY)[0].outputs[0]
    return {
        "drafted": drafted.token_ids,
        "plain": answer(load(num_speculative_tokens=0)).token_ids,
        "chat": chat.token_ids,
        "gguf": answer(load(gguf_file)).token_ids,
        "sentencepiece": answer(load(pieces)).token_ids,
        "transformers": llm.get_tokenizer().encode(PROMPT),
    }


if __name__ == "__main__":
    print(json.dumps(main_job(*sys.argv[1:])))
