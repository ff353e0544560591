"""Heads that do not fit are refused at load, with the tensor that shows it."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM
from forerun.errors import ForerunError
from support.drafts import drafter_of, engine_of, first_rate
from support.heads import HEADS, HIDDEN, Eagle, Eagle3, Medusa, Mlp, write_heads
from support.models import VOCAB_SIZE, write_llama
from support.runs import answer, drafted, essence, greedy, plain

LAYOUTS = [
    (Medusa, "tgi-v1"),
    (Medusa, "tgi-v2"),
    (Medusa, "vllm"),
    (Medusa, "cut-out"),
    (Eagle, "vllm"),
    (Eagle3, "speculators"),
    (Mlp, "speculator."),
]
each_layout = pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
# The target's LM head stands in for EAGLE's, and t2d only repeats d2t.
OPTIONAL = {Eagle: {"lm_head.weight"}, Eagle3: {"t2d"}}


class Saved:
    """Heads on disk, to be tampered with."""

    def __init__(self, heads, folder, layout):
        self.folder = Path(heads.save(folder, layout))
        (self._file,) = self.folder.glob("*.safetensors")
        self.tensors = {name: value.clone() for name, value in load_file(self._file).items()}

    def with_tensors(self, changes):
        """None removes a tensor."""
        tensors = {k: v for k, v in (self.tensors | changes).items() if v is not None}
        return write_heads(self.folder, None, tensors, self._file.name)

    def with_config(self, **changes):
        path = self.folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return self.folder


def refusal(model, heads, length=None, **options):
    with pytest.raises(ForerunError) as caught:
        drafted(model, heads, length, **options)
    return str(caught.value)


@each_layout
def test_any_missing_tensor_is_named(kind, layout, language, tmp_path):
    saved = Saved(kind(language), tmp_path, layout)
    for name, tensor in saved.tensors.items():
        if name not in OPTIONAL.get(kind, ()):
            message = refusal(language.path, saved.with_tensors({name: None}))
            assert name in message
            assert name == "d2t" or str(list(tensor.shape)) in message


@each_layout
def test_any_tensor_of_another_size_is_named_with_both_shapes(kind, layout, language, tmp_path):
    saved = Saved(kind(language), tmp_path, layout)
    for name, tensor in saved.tensors.items():
        if tensor.is_floating_point():
            wider = torch.cat([tensor, tensor[..., :8]], -1)
            message = refusal(language.path, saved.with_tensors({name: wider}))
            assert f"{name} as {list(wider.shape)}" in message
            assert str(list(tensor.shape)) in message


@each_layout
def test_an_unknown_tensor_is_named(kind, layout, language, tmp_path):
    saved = Saved(kind(language), tmp_path, layout)
    message = refusal(language.path, saved.with_tensors({"gate.weight": torch.ones(2, 5)}))
    assert "gate.weight [2, 5]" in message


@each_layout
def test_a_model_of_another_hidden_size(kind, layout, language, tiny, tmp_path):
    message = refusal(tiny, kind(language).save(tmp_path, layout))
    assert re.search(r"weight as \[\d+, \d+\], but \[\d+, \d+\] is needed .* size 72", message)


@pytest.mark.parametrize("kind", [Medusa, Mlp])
def test_more_tokens_than_heads(kind, language, tmp_path):
    message = refusal(language.path, kind(language).save(tmp_path), 16)
    assert re.search(rf"is 16, .* at most {HEADS}", message)


def test_a_file_format_is_no_quantization_for_heads(language, tmp_path):
    heads = Medusa(language).save(tmp_path)
    assert "not gptq" in refusal(language.path, heads, speculative_model_quantization="gptq")


def test_a_vocabulary_of_another_family(language, tmp_path):
    saved = Saved(Medusa(language), tmp_path, "tgi-v1")
    message = refusal(language.path, saved.with_tensors({"0.1.weight": torch.ones(900, HIDDEN)}))
    assert "[900, 64]" in message
    assert f"[{VOCAB_SIZE}, 64]" in message


def test_padded_vocabularies_both_ways_round(language, fitted, tmp_path):
    saved = Saved(fitted(Medusa), tmp_path / "heads", "tgi-v1")
    padded_model = write_llama(tmp_path / "model")
    model = type(language.model).from_pretrained(language.path)
    model.resize_token_embeddings(VOCAB_SIZE + 128)
    model.save_pretrained(padded_model)
    # The padding has the highest logits that these heads give, and must never be offered.
    padded_heads = {
        f"{i}.1.weight": torch.cat([language.model.lm_head.weight, 9 * torch.randn(128, HIDDEN)])
        for i in range(HEADS)
    }
    for target, changes in ((padded_model, {}), (language.path, padded_heads)):
        llm, prompt = drafted(target, saved.with_tensors(changes), HEADS), language.prompt(9)
        completion = answer(llm, prompt, greedy())
        assert essence(completion) == essence(answer(plain(target), prompt, greedy()))
        assert first_rate(completion) > 0.4


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda ids, d2t: ids, "other tokens than t2d"),
        (lambda ids, d2t: d2t + 1000, "outside"),
        (lambda ids, d2t: d2t - 1000, "outside"),
        (lambda ids, d2t: d2t - ids, "twice"),
        (lambda ids, d2t: d2t.float(), "no list of ids"),
    ],
)
def test_a_vocabulary_map_that_cannot_be_right(change, fault, language, tmp_path):
    heads = Eagle3(language)
    saved = Saved(heads, tmp_path, "speculators")
    folder = saved.with_tensors({"d2t": change(heads.ids, saved.tensors["d2t"])})
    assert fault in refusal(language.path, folder)


@pytest.mark.parametrize("layer_ids", [[1, 2, 9], [1, 1, 2], "123", [0.5, 1, 2]])
def test_taps_that_the_model_lacks(layer_ids, language, tmp_path):
    saved = Saved(Eagle3(language), tmp_path, "speculators")
    folder = saved.with_config(eagle_aux_hidden_state_layer_ids=layer_ids)
    assert "distinct layers among this model's 3" in refusal(language.path, folder)


@pytest.mark.parametrize(
    ("base", "warns"), [("org/other-7b", True), ("/elsewhere/{}", False), ("org/{}", False)]
)
def test_heads_for_another_base_draw_a_warning(base, warns, language, tmp_path, caplog):
    base = base.format(Path(language.path).name)
    saved = Saved(Medusa(language), tmp_path, "tgi-v2")
    drafted(language.path, saved.with_config(base_model_name_or_path=base), None)
    assert (f"made for {base}, and the model is {language.path}." in caplog.text) == warns


@pytest.mark.parametrize(
    ("kind", "method"),
    [(Medusa, "medusa"), (Eagle, "eagle"), (Eagle3, "eagle3"), (Mlp, "mlp_speculator")],
)
def test_the_method_is_checked_against_the_tensors(kind, method, language, tmp_path):
    config = {"method": method, "model": kind(language).save(tmp_path)}
    assert drafter_of(LLM(language.path, speculative_config=config)).name == method
    config["method"] = "eagle3" if kind in (Eagle, Mlp) else "mlp_speculator"
    with pytest.raises(ForerunError, match=f"given as '{config['method']}'.* is '{method}'"):
        LLM(language.path, speculative_config=config)


def test_files_that_are_no_heads(language, tmp_path):
    unknown = write_heads(tmp_path / "unknown", None, {"adapter.0.weight": torch.ones(2)})
    assert "adapter.0.weight" in refusal(language.path, unknown)

    bare = Path(Eagle(language).save(tmp_path / "bare"))
    (bare / "config.json").unlink()
    assert "eagle heads but no config.json" in refusal(language.path, bare)

    cut = Path(Medusa(language).save(tmp_path / "cut", "original")) / "medusa_lm_head.pt"
    cut.write_bytes(cut.read_bytes()[:5000])
    assert "damaged" in refusal(language.path, cut.parent)


def test_a_tied_mlp_speculator_may_store_its_copies(language, tmp_path):
    saved = Saved(Mlp(language), tmp_path, "speculator.")
    stages = drafter_of(
        drafted(language.path, saved.with_config(tie_weights=True), 3)
    ).network.stages
    assert len({stage.lm_head for stage in stages}) == 1
    assert len({stage.projection for stage in stages}) == 2


def test_eagle_s_states_and_kv_count_in_the_budget(language, tmp_path):
    budget = {"kv_cache_memory_bytes": 1 << 22}
    llm = drafted(language.path, Eagle3(language).save(tmp_path), None, **budget)
    target_kv = 3 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their size, fp32
    own_kv, states = 2 * 2 * 16 * 2, 3 * HIDDEN * 4
    assert engine_of(llm).stats().kv_blocks == (1 << 22) // (16 * (target_kv + own_kv + states))
