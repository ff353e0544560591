import pytest

from forerun.cli.flags import engine_options
from forerun.config.fields import options_of
from forerun.config.server import ServerConfig
from forerun.config.yaml_file import read_options
from forerun.errors import OptionError

KNOWN = engine_options() | {name: spec for name, (spec, _) in options_of(ServerConfig).items()}
TEXT = """\
# A comment
port: "8001"
served-model-name: [chat, 1.10]
api_key: 0123
speculative-model: [ngram]
speculative-config: {num_speculative_tokens: 3}
no-enable-prefix-caching: true
stall-timeout: 1e2
revision: null
speculative-config.method: ngram
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_their_flags_would_be(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(TEXT, encoding, newline="\r\n")
    assert read_options(tmp_path / "c.yaml", KNOWN) == {
        "port": 8001,
        "served_model_name": ["chat", "1.10"],
        "api_key": ["0123"],
        "speculative_model": "[ngram]",
        "speculative_config": {"num_speculative_tokens": 3, "method": "ngram"},
        "enable_prefix_caching": False,
        "stall_timeout": 100.0,
        "revision": None,
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("host: a\nprot: 1", "line 2: There is no option 'prot'; did you mean 'port'"),
        ("port: eighty", "line 1: port must be a whole number"),
        ("max-n: 1\nmax_n: 2", "line 2: max_n is given twice"),
        ("host: a\n\tport: 1", "line 2, is not valid YAML"),
        ("host: \x07", "is not valid YAML"),
        ("api-key:", "line 1: api_key has no value"),
        ("speculative-config.model: a\nspeculative-config.model: b", "model is given twice"),
        ("port.number: 1", "line 1: port must be a whole number"),
        ("- port", "option: value"),
        ("speculative-config: !!python/object:dict {}", "is not valid YAML"),
    ],
)
def test_faults_name_their_line(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(OptionError, match=words):
        read_options(tmp_path / "c.yaml", KNOWN)
