"""Each target gives bytes to a parser. Only a ForerunError may come out of it."""

import argparse
import json
import random
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from forerun import LLM, SamplingParams
from forerun.chat.chat_request import Tool
from forerun.chat.events import fold
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools.formats.hermes import HERMES
from forerun.chat.tools.formats.llama import LLAMA
from forerun.chat.tools.formats.mistral import MISTRAL, MISTRAL_ARGS
from forerun.chat.tools.tool_choice import ToolChoice
from forerun.checkpoints.chat_template import read_template
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tensors import open_file
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.cli import serve
from forerun.cli.flags import config_from
from forerun.cli.terminal import command_defaults
from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.engine.loader import load_engine
from forerun.models.source import ModelSource
from forerun.prompt_files import PromptRecord, read_prompts
from forerun.speculation.drafters.ngram import datastore
from forerun.training.data import read_data
from fuzz import layouts

NAMES = (
    *("tool_calls", "model", "heads", "tokenizer", "gguf_layout", "gguf_bytes", "pickle"),
    *("datastore", "prompts", "training_data", "yaml_config", "chat_template"),
)
FORMATS = (HERMES, LLAMA, MISTRAL, MISTRAL_ARGS)
GGUF_BYTES = 2**19  # a header is followed by zeros up to this size
_SMALL = {"threads": 1, "num_gpu_blocks_override": 32, "backend": "native"}


class Unwritable(Exception):
    """The input describes no file, so there is nothing to try."""


@contextmanager
def _writing():
    try:
        yield
    except Exception as error:
        raise Unwritable from error


class Targets:
    """`base` is a whole model, whose tokenizer the others borrow."""

    def __init__(self, base: Path, scratch: Path):
        self._base, self._scratch = base, scratch

    @cached_property
    def _input_processor(self):
        return load_engine(EngineConfig(str(self._base), **_SMALL)).input_processor

    @cached_property
    def _serve_parser(self):
        parser = argparse.ArgumentParser()
        serve.add_serve_flags(parser)
        return parser

    def _file(self, name, data):
        (self._scratch / name).write_bytes(data)
        return self._scratch / name

    def _folder(self, data):
        with _writing():
            layouts.write_folder(json.loads(data), self._scratch / "folder", self._base)
        return str(self._scratch / "folder")

    def tool_calls(self, data):
        """The first byte picks the settings. Any cutting must give what the whole text gives."""
        mode, text = sum(data[:1]), data[1:].decode(errors="replace")
        functions = [Tool(name="say"), Tool(name="now")]
        tools = ToolChoice(FORMATS[mode % 4], functions, bool(mode & 4), bool(mode & 8), None)
        reasoning = (None, "optional", "started")[(mode >> 4) % 3]
        whole = _read_answer([text], reasoning, tools)
        cuts = sorted(random.Random(data).choices(range(len(text) + 1), k=4))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert _read_answer(pieces, reasoning, tools) == whole
        assert _read_answer([*text, ""], reasoning, tools) == whole
        json.dumps(whole, ensure_ascii=False).encode()
        return whole

    def model(self, data):
        _converse(self._folder(data))

    def heads(self, data):
        llm = LLM(self._base, speculative_model=self._folder(data), **_SMALL)
        params = SamplingParams(max_tokens=4, num_speculative_tokens=2, ignore_eos=True)
        llm.generate("red", params, use_tqdm=False)

    def tokenizer(self, data):
        tokenizer = Tokenizer(Repository(self._folder(data)))
        text = tokenizer.chat_template.render([{"role": "user", "content": "red é 😀 " * 4}])
        tokens = tokenizer.encode(text)
        tokenizer.decode(tokens)
        assert all(isinstance(tokenizer.token_text(token), str) for token in tokens)
        assert tokenizer.fingerprint

    def gguf_layout(self, data):
        with _writing():
            layouts.write_gguf(json.loads(data), self._scratch / "model.gguf")
        _converse(self._scratch / "model.gguf")

    def gguf_bytes(self, data):
        source = ModelSource(Repository(str(self._file("m.gguf", data.ljust(GGUF_BYTES, b"\0")))))
        assert source.fingerprint and source.generation_config

    def pickle(self, data):
        for tensor in open_file(self._file("weights.bin", data)).values():
            array = tensor.read()
            assert array.shape == tensor.shape
            np.array(array, np.float32)

    def datastore(self, data):
        """The checksum is made to fit, since otherwise nothing would get past it."""
        tokenizer = self._input_processor.tokenizer
        with _writing():
            given = json.loads(data)
            arrays = {
                name: np.array(values, np.dtype(dtype).name)
                for name, (dtype, values) in given["arrays"].items()
            }
            own = {"crc32": datastore._checksum(*arrays.values())}
            own |= {"tokenizer_fingerprint": tokenizer.fingerprint}
            path = self._scratch / datastore.FILE_NAME
            safetensors.numpy.save_file(arrays, path, own | given["metadata"])
        store = datastore.Datastore(self._scratch, tokenizer)
        for text in ("red green", " blue", "x"):
            length, ranks = store.longest_match(tokenizer.encode(text))
            for rank in ranks:
                assert len(store.following(rank, length, 4)) <= 4

    def prompts(self, data):
        for record in read_prompts(str(self._file("prompts.jsonl", data))):
            record.request(self._input_processor, {})
            json.dumps(record.fields)

    def training_data(self, data):
        read_data([self._file("data", data)], self._input_processor.tokenizer.chat_template)

    def yaml_config(self, data):
        args = self._serve_parser.parse_args(["--config", str(self._file("config.yaml", data))])
        ServerConfig(**serve.server_options_from(args))
        config_from(args)

    def chat_template(self, data):
        source = read_template(str(self._file("template.jinja", data)))
        messages = [{"role": "user", "content": "red"}]
        self._input_processor.tokenizer.chat_template.with_source(source).render(messages)


def _converse(model):
    engine = load_engine(EngineConfig(str(model), **_SMALL))
    defaults = command_defaults(engine) | {"max_tokens": 2}
    request = PromptRecord("", {"prompt": "red"}).request(engine.input_processor, defaults)
    list(engine.run([request]))


def _read_answer(pieces, reasoning, tools):
    parser, events = OutputParser(reasoning, tools), []
    for place, piece in enumerate(pieces, 1):
        events += parser.feed(piece, place == len(pieces))
    answer = fold(events)
    if parser.has_whole_calls:
        assert all(isinstance(json.loads(call.arguments), dict) for call in answer.calls)
    return answer.reasoning, answer.text, [[call.name, call.arguments] for call in answer.calls]
