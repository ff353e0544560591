"""The fuzzer's parts work, and its seeds are valid."""

from pathlib import Path

import pytest
import tokenizers

from forerun.errors import ModelError
from fuzz.seeds import Seeds
from fuzz.targets import NAMES, Targets
from fuzz.worker import TooSlow, fault_of, words_of_the_source


@pytest.mark.parametrize("name", NAMES)
def test_each_target_takes_its_seeds_without_a_refusal(name, language, tmp_path):
    seeds = getattr(Seeds(language, tmp_path), name)()
    target = getattr(Targets(Path(language.path), tmp_path), name)
    assert seeds
    for seed in seeds:
        target(seed)


def test_mutations_know_the_keys_that_the_parsers_read():
    assert {"hidden_size", "rope_theta", "chat_template"} <= set(words_of_the_source())


def test_planted_faults_are_noticed():
    def refuse(data):
        raise ModelError("No.")

    def spin(data):
        while True:
            try:
                sum(range(1000))
            except Exception:
                continue

    def panic(data):
        tokenizers.decoders.Strip("a", 1, 2).decode(["a"])

    assert fault_of(len, b"") is None and fault_of(refuse, b"") is None
    assert type(fault_of(int, b"x")) is ValueError
    assert type(fault_of(spin, b"", seconds=0.05)) is TooSlow
    assert type(fault_of(panic, b"")).__name__ == "PanicException"
