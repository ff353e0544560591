"""Times a small edit to a 60-line file, plainly, with no flag, and with the file as the prediction.

    edit.py MODEL [QUANTIZATION] [--tool-call]

The file is the start of the code in Python's own colorsys module. With --tool-call the answer is
the JSON string of a call. Its start is given, since a small model would not write one unaided.
"""

import argparse
import colorsys
import inspect

from forerun import LLM, SamplingParams

MAX_TOKENS = 200
CALL = (
    '{"name": "write_file", "arguments": {"path": "colors.py", "content": "def to_yiq(r, g, b):\\n'
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("quantization", nargs="?")
    parser.add_argument("--tool-call", action="store_true")
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS)
    args = parser.parse_args()
    source = inspect.getsource(colorsys)
    lines = source[source.index("def rgb_to_yiq") :].splitlines()
    code = "\n".join([line for line in lines if line.strip() and not line.startswith("#")][:60])
    task = "Rename rgb_to_yiq to to_yiq in this file. "
    task += (
        "Call write_file with the whole new file."
        if args.tool_call
        else "Reply with the whole file and nothing else."
    )
    messages = [{"role": "user", "content": f"{task}\n\n```python\n{code}\n```"}]
    settings = {"plain": {"num_speculative_tokens": 0}, "no flag": {}}
    if args.tool_call:
        messages.append({"role": "assistant", "content": f"<tool_call>[{CALL}"})
    else:
        settings["predicted"] = {"prediction": code}
    llm = LLM(args.model, quantization=args.quantization, disable_log_stats=True)

    rates, answers = {}, {}
    for name, options in settings.items():
        params = SamplingParams(temperature=0, max_tokens=args.max_tokens, **options)
        [output] = llm.chat(messages, params, continue_final_message=args.tool_call)
        answers[name] = tokens = output.outputs[0].token_ids
        seconds = output.metrics.last_token_time - output.metrics.first_token_time
        rates[name] = (len(tokens) - 1) / seconds
        print(
            f"{name}: {len(tokens)} tokens at {rates[name]:.1f} tokens/s, "
            f"{rates[name] / rates['plain']:.2f}x; the same: {tokens == answers['plain']}"
        )


if __name__ == "__main__":
    main()
