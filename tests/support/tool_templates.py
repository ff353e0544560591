"""A small chat template for each tool format. A reply stands between `model:` and END."""

END = "<END>"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_OBJECT = f'{{"name": "{_NAME}", "arguments": {_JSON}}}'
_RAW = "{{ v if v is string else v | tojson }}"
_MACROS = (
    "{% macro gemma(v, q) %}{% if v is string %}{{ q ~ v ~ q }}{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ gemma(x, q) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}{{ gemma(x, q) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro python(v) %}{% if v is string %}{{ v | tojson }}{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k | tojson }}: {{ python(x) }}{{ '' if loop.last else ', ' }}"
    "{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}{{ python(x) }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}]{% else %}{{ v }}{% endif %}{% endmacro %}"
)
THINK = "<think>\n", "\n</think>\n\n"


def _each(argument):
    return "{% for k, v in c.function.arguments.items() %}" + argument + "{% endfor %}"


def _template(call, start="", between="", end="", thought=THINK, answer="", mention=""):
    return (
        f"{_MACROS}{{# {mention} #}}{{{{ tools | tojson }}}}{{% for m in messages %}}"
        "{% if m.role == 'assistant' %}model:{% if m.reasoning %}"
        f"{thought[0]}{{{{ m.reasoning }}}}{thought[1]}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{{{ m.content }}}}{{% endif %}}"
        f"{{% for c in m.tool_calls %}}{{{{ {start!r} if loop.first else {between!r} }}}}{call}"
        f"{{{{ {end!r} if loop.last else '' }}}}{{% endfor %}}{END}"
        "{% else %}{{ m.role }}:{{ m.content }}|{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}model:{% endif %}"
    )


def _list(opener, closer="", **options):
    return _template(_OBJECT, f"{opener}[", ", ", f"]{closer}", **options)


def _qwen(tag, line, **options):
    parameters = _each("<parameter={{ k }}>" + f"{line}{_RAW}{line}</parameter>\n")
    call = f"<{tag}>\n<function={_NAME}>{{{{ '\\n' }}}}{parameters}</function>\n</{tag}>"
    return _template(call, between="\n", **options)


def _glm(line):
    pairs = _each("<arg_key>{{ k }}</arg_key>" + f"{line}<arg_value>{_RAW}</arg_value>{line}")
    return _template(f"<tool_call>{_NAME}{line}{pairs}</tool_call>", between=line)


def _invoke(prefix, flag=""):
    parameter = f'<{prefix}parameter name="{{{{ k }}}}"{flag}>{_RAW}</{prefix}parameter>\n'
    return f'<{prefix}invoke name="{_NAME}">\n{_each(parameter)}</{prefix}invoke>\n'


def _gemma(opener, closer, quote, **options):
    call = f"{opener}call:{_NAME}{{{{ gemma(c.function.arguments, {quote!r}) }}}}{closer}"
    return _template(call, **options)


_DSML = "\uff5cDSML\uff5c"
_DSML_CALL = _invoke(_DSML, ' string="{{ (v is string) | tojson }}"')
_KEYWORDS = _NAME + "(" + _each("{{ k }}={{ python(v) }}{{ '' if loop.last else ', ' }}") + ")"
_CALLS, _END_CALLS, _CALL, _END_CALL, _SEP = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_MISTRAL = {"thought": ("[THINK]", "[/THINK]")}
_NEXT = "<|start|>assistant"

# By a name of vLLM's for the parser. A variant follows a plus.
TEMPLATES = {
    "hermes": _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "longcat": _template(f"<longcat_tool_call>\n{_OBJECT}\n</longcat_tool_call>", between="\n"),
    "llama3_json": _template(
        _OBJECT.replace('"arguments"', '"parameters"'), mention="<|start_header_id|>ipython"
    ),
    "mistral": _list("[TOOL_CALLS]", **_MISTRAL),
    "mistral+args": _template(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", **_MISTRAL),
    "mistral+ids": _template(f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}"),
    "granite": _list("<|tool_call|>", mention="<|tool_call|> followed by a JSON list"),
    "nemotron_json": _list("<TOOLCALL>", "</TOOLCALL>"),
    "jamba": _list("<tool_calls>", "</tool_calls>"),
    "phi4_mini_json": _list("functools"),
    "cohere_command3": _template(
        f'{{"tool_call_id": "0", "tool_name": "{_NAME}", "parameters": {_JSON}}}',
        *("<|START_ACTION|>[\n    ", ",\n    ", "\n]<|END_ACTION|>"),
        thought=("<|START_THINKING|>", "<|END_THINKING|>"),
    ),
    "qwen3_xml": _qwen("tool_call", "\n"),
    "seed_oss": _qwen("seed:tool_call", "", thought=("<seed:think>", "</seed:think>")),
    "glm47": _glm(""),
    "glm45": _glm("\n"),
    "gemma4": _gemma(
        "<|tool_call>", "<tool_call|>", '<|"|>', thought=("<|channel>thought\n", "\n<channel|>")
    ),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "openai": _template(
        f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}",
        thought=("<|channel|>analysis<|message|>", f"<|end|>{_NEXT}"),
        answer="<|channel|>final<|message|>",
    ),
    "muse_glimmer": _template(
        f" to={_NAME}<|message|><atem:function_calls>\n{_invoke('atem:')}</atem:function_calls>",
        between=f"<|eom|>{_NEXT}",
        thought=(" to=self<|message|>", f"<|eom|>{_NEXT}"),
        answer=" to=user<|message|>",
    ),
    "lfm2": _template(_KEYWORDS, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "pythonic": _template(_KEYWORDS, "[", ", ", "]", mention="[func_name1("),
    "olmo3": _template(_KEYWORDS, "<function_calls>", "\n", "</function_calls>"),
    "deepseek_v3": _template(
        f"{_CALL}function{_SEP}{_NAME}\n```json\n{_JSON}\n```{_END_CALL}", _CALLS, "\n", _END_CALLS
    ),
    "deepseek_v31": _template(f"{_CALL}{_NAME}{_SEP}{_JSON}{_END_CALL}", _CALLS, "", _END_CALLS),
    "deepseek_v32": _template(
        _DSML_CALL, f"<{_DSML}function_calls>\n", "", f"</{_DSML}function_calls>"
    ),
    "deepseek_v4": _template(_DSML_CALL, f"<{_DSML}tool_calls>\n", "", f"</{_DSML}tool_calls>"),
    "minimax_m2": _template(_invoke(""), "<minimax:tool_call>\n", "", "</minimax:tool_call>"),
    "kimi_k2": _template(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        *("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
}
# The tags that a vocabulary of special tokens has.
SPECIAL = [
    *(_DSML, _CALLS, _END_CALLS, _CALL, _END_CALL, _SEP, '<|"|>', "<|tool_call>", "<tool_call|>"),
    *("<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
    *("<|end|>", "<|eom|>", "<|tool_call_start|>", "<|tool_call_end|>", "<|tool_response>"),
    *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<think>", "</think>"),
]
