"""Valid inputs for each target, from which the fuzzer sets out."""

import io
import json
from pathlib import Path

import torch
from safetensors.numpy import load_file

from forerun.chat.chat_request import PastCall
from forerun.checkpoints.gguf.header import open_gguf
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.speculation.drafters.ngram.datastore import FILE_NAME, write_datastore
from fuzz.layouts import describe_folder, describe_gguf
from fuzz.targets import FORMATS
from support import heads
from support.architectures import SETTINGS, write_model
from support.gguf_files import write_gguf
from support.models import CHAT_TEMPLATE, write_llama
from support.quantizers import write_quantized

_SMALL = {"hidden_size": 32, "num_hidden_layers": 1}
_LAYER_PATTERNS = {"layer_types", "layers_block_type", "n_routed_experts"}
_ROPES = (
    {"rope_type": "yarn", "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 16},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4},
    {"rope_type": "linear", "factor": 2.0},
)
_CALL = {"type": "function", "function": {"name": "now", "arguments": {}}}
_MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "red"}]},
    {"role": "user", "content": "green"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "blue"},
]
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/n"}, "b": {"type": "array", "maxItems": 3}},
    "$defs": {"n": {"anyOf": [{"type": "integer", "minimum": 3}, {"pattern": "^a+$"}]}},
    "required": ["a"],
}
_YAML = b"""model: m
port: 8000
api-key: [a, "0123"]
no-enable-prefix-caching: true
speculative-model: [ngram]
allowed-origins: '["*"]'
gpu_memory_utilization: 0.5
rope-scaling: '{"factor": 2}'
hf-overrides: {}
speculative-config:
  method: ngram
  num_speculative_tokens: &k !!int 3
  prompt_lookup_max: *k
"""


def _json(*values):
    return [json.dumps(value).encode() for value in values]


class Seeds:
    """A method for each target."""

    def __init__(self, language: heads.Language, scratch: Path):
        self._language, self._scratch = language, scratch

    def _model(self, model_type):
        has_pattern = _LAYER_PATTERNS & set(SETTINGS[model_type])
        sizes = {"hidden_size": _SMALL["hidden_size"]} if has_pattern else _SMALL
        return write_model(self._scratch / model_type, model_type, **sizes)

    def tool_calls(self):
        calls = [("say", {"text": 'a "}" \\ é', "n": [1.5, {}]}), ("now", {})]
        starts = ("", "<think>\nHm\n</think>\n\n", "Hm</think>")
        past = [PastCall(*call) for call in calls]
        return [
            bytes([mode]) + (starts[mode >> 4] + FORMATS[mode % 4].written(past)).encode()
            for mode in range(48)
        ]

    def model(self):
        folders = [self._model(model_type) for model_type in SETTINGS]
        folders.append(
            write_llama(self._scratch / "shards", shard_size="99KB", num_hidden_layers=1)
        )
        for method in ("gptq", "awq", "compressed-tensors"):
            reordered = method != "awq"
            written = write_quantized(
                folders[0], self._scratch / method, method, reordered=reordered
            )
            folders.append(written[0])
        llama, *others = map(describe_folder, folders)
        llama["generation_config.json"] |= {"do_sample": True, "top_p": 0.9, "top_k": 5}
        configs = [llama["config.json"] | {"rope_scaling": rope} for rope in _ROPES]
        return _json(*others, *(llama | {"config.json": config} for config in configs))

    def heads(self):
        layouts = {
            heads.Medusa: ("tgi-v2", "tgi-v1", "vllm", "vllm-shared", "cut-out"),
            heads.Eagle: ("original", "vllm"),
            heads.Eagle3: ("original", "speculators"),
            heads.Mlp: ("speculator.",),
        }
        seeds = [
            describe_folder(kind(self._language).save(self._scratch / f"{index}-{name}", name))
            for index, (kind, names) in enumerate(layouts.items())
            for name in names
        ]
        own = {"forerun": {"format_version": 1}, "base_model_name_or_path": "base"}
        seeds[0]["config.json"] |= own
        return _json(*seeds)

    def tokenizer(self):
        files = describe_folder(self._language.path, without=("config.json",))
        files = {name: files[name] for name in files if name.startswith("tokenizer")}
        files["tokenizer_config.json"] |= {
            "added_tokens_decoder": {"400": {"content": "<new>", "special": True}},
            "bos_token": {"content": "<|start|>"},
        }
        files["tokenizer.json"] |= {
            "truncation": {"max_length": 4, "stride": 1, "strategy": "LongestFirst"},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [
                    {"SpecialToken": {"id": "s", "type_id": 0}},
                    {"Sequence": {"id": "A", "type_id": 0}},
                ],
                "pair": [],
                "special_tokens": {"s": {"id": "s", "ids": [1], "tokens": ["<|start|>"]}},
            },
        }
        return _json(files)

    def _gguf_files(self):
        kinds = {"llama": "F16", "mixtral": "F32", "gemma3_text": "F16", "qwen3_moe": "BF16"}
        folders = {self._model(model_type): kind for model_type, kind in kinds.items()}
        folders[write_model(self._scratch / "q", "llama", intermediate_size=32, **_SMALL)] = "Q4_0"
        return [write_gguf(folder, f"{folder}.gguf", kind) for folder, kind in folders.items()]

    def gguf_layout(self):
        return _json(*map(describe_gguf, self._gguf_files()))

    def gguf_bytes(self):
        seeds = []
        for path in map(Path, self._gguf_files()):
            end = min(tensor.start for tensor in open_gguf("seed", [path]).tensors.values())
            seeds.append(path.read_bytes()[:end])
        return seeds

    def pickle(self):
        whole = torch.arange(12.0).reshape(3, 4)
        tensors = {"a": whole.T, "b": {"c": whole[1:, 2], "d": torch.nn.Parameter(whole.half())}}
        seeds = []
        for is_zip in (False, True):
            file = io.BytesIO()
            torch.save({"state_dict": tensors}, file, _use_new_zipfile_serialization=is_zip)
            seeds.append(file.getvalue())
        return seeds

    def datastore(self):
        tokenizer = Tokenizer(Repository(self._language.path))
        document = torch.tensor(tokenizer.encode("red green blue red green pink")).numpy()
        write_datastore(self._scratch, [document], tokenizer)
        stored = load_file(self._scratch / FILE_NAME)
        arrays = {
            key: [stored[key].dtype.name, stored[key].tolist()] for key in sorted(stored)[::-1]
        }
        return _json({"arrays": arrays, "metadata": {"format_version": "1"}})

    def prompts(self):
        forms = [{"json": _SCHEMA}, {"regex": "a[bc]{2,9}"}, {"choice": ["a", "b"]}]
        forms += [{"grammar": 'start: A+ "b"\nA: /[0-9]/'}, {"grammar": 'root ::= "a" [b-c]*'}]
        rows = [
            "red",
            {"messages": _MESSAGES, "temperature": 0.5, "stop": ["x"], "n": 2, "seed": 3},
            {"prompt_token_ids": [5, 6], "logit_bias": {"7": 2}, "allowed_token_ids": [7]},
            {"turns": ["red", "blue"], "bad_words": ["pink"], "truncate_prompt_tokens": 3},
        ]
        formed = [{"prompt": "red", "structured_outputs": form} for form in forms]
        lines = b"\r\n".join(_json(*rows))
        return [*_json(rows, *formed), lines, lines.decode().encode("utf-16")]

    def training_data(self):
        rows = [
            {"messages": _MESSAGES, "tools": json.dumps([_CALL])},
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {"instruction": "c", "input": "d", "system": "e"},
            {"text": "f"},
            {"prompt": "g"},
            *"hijk",
        ]
        return [*_json(rows), b"\n".join(_json(*rows)), "\n".join("abcdefghi").encode()]

    def yaml_config(self):
        config = {"model": "m", "speculative_config": {"model": "d"}, "served_model_name": ["a"]}
        return [_YAML, *_json(config)]

    def chat_template(self):
        return [CHAT_TEMPLATE.encode(), b"{% generation %}{{ messages|tojson }}{% endgeneration %}"]
