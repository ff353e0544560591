"""Times a small edit to a 60-line file, with the file as the prediction and with no speculation.

    edit.py MODEL [QUANTIZATION]

The file is the start of the code in Python's own colorsys module.
"""

import argparse
import colorsys
import inspect

from forerun import LLM, SamplingParams

MAX_TOKENS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("quantization", nargs="?")
    args = parser.parse_args()
    source = inspect.getsource(colorsys)
    lines = source[source.index("def rgb_to_yiq") :].splitlines()
    code = "\n".join([line for line in lines if line.strip() and not line.startswith("#")][:60])
    task = "Rename rgb_to_yiq to to_yiq in this file. Reply with the whole file and nothing else."
    messages = [{"role": "user", "content": f"{task}\n\n```python\n{code}\n```"}]
    llm = LLM(args.model, quantization=args.quantization, disable_log_stats=True)

    rates, answers = [], []
    for options in ({"num_speculative_tokens": 0}, {"prediction": code}):
        params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, **options)
        [output] = llm.chat(messages, params)
        answers.append(output.outputs[0].token_ids)
        seconds = output.metrics.last_token_time - output.metrics.first_token_time
        rates.append((len(answers[-1]) - 1) / seconds)
    print(
        f"{len(answers[0])} tokens: {rates[0]:.1f} tokens/s plain, {rates[1]:.1f} predicted, "
        f"{rates[1] / rates[0]:.2f}x; the same: {answers[0] == answers[1]}"
    )


if __name__ == "__main__":
    main()
