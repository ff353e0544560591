"""vLLM's names for tool-call and reasoning parsers, each with the formats that it stands for."""


def _by_name(families: dict[str, str]) -> dict[str, str]:
    return dict(sorted((name, key) for key, names in families.items() for name in names.split()))


# The keys are families in chat/tools/formats.
TOOL_PARSERS = _by_name(
    {
        "cohere": "cohere_command3 cohere_command4",
        "deepseek_v3": "deepseek_v3",
        "deepseek_v31": "deepseek_v31",
        "dsml": "deepseek_v32 deepseek_v4",
        "functiongemma": "functiongemma",
        "gemma4": "gemma4",
        "glm": "glm45 glm47 poolside_v1",
        "granite": "granite",
        "harmony": "openai",
        "hermes": "hermes granite4 ernie45",
        "jamba": "jamba hunyuan_a13b",
        "kimi": "kimi_k2",
        "lfm": "lfm2",
        "llama": "llama3_json llama4_json",
        "longcat": "longcat",
        "minimax": "minimax_m2",
        "mistral": "mistral",
        "muse": "muse_glimmer",
        "nemotron": "nemotron_json",
        "olmo": "olmo3",
        "phi": "phi4_mini_json",
        "pythonic": "pythonic llama4_pythonic",
        "qwen_xml": "qwen3_coder qwen3_xml mimo step3p5",
        "seed": "seed_oss",
    }
)
# The keys are formats in sampling/reasoning.py.
REASONING_PARSERS = _by_name(
    {
        "cohere": "cohere_command3 cohere_command4",
        "gemma4": "gemma4",
        "granite": "granite",
        "harmony": "openai_gptoss",
        "minimax_m3": "minimax_m3",
        "mistral": "mistral",
        "muse": "muse_glimmer",
        "seed": "seed_oss",
        "think": "deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 holo2 kimi_k2 mimo minimax_m2 "
        "nemotron_v3 olmo3 poolside_v1 qwen3 step3 step3p5",
        "none": "none minimax_m2_append_think",  # which leaves the reasoning in the text
    }
)
