"""Tells the tensors of MTP layers from those of their model, by name."""

import re
from collections.abc import Collection

_PREFIX = re.compile(r"(model\.)?(language_model\.)?mtp\.")
# DeepSeek and GLM store the layer after the model's own, none of which has these.
_APPENDED = re.compile(r"(model\.layers\.\d+\.)(enorm|hnorm|eh_proj)\..*")
# From the modules of speculators' MTP layer to those of Qwen's checkpoints.
_SPECULATORS = {
    "token_layernorm": "pre_fc_norm_embedding",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "input_proj": "fc",
    "final_layernorm": "norm",
}


def mtp_names(names: Collection[str]) -> dict[str, str]:
    """Those of a checkpoint's names that belong to MTP layers, each with the name to read it by."""
    layers = tuple({match[1] for match in map(_APPENDED.fullmatch, names) if match})
    found = {}
    for name in names:
        if prefix := _PREFIX.match(name):
            found[name] = f"mtp.{name[prefix.end() :]}"
        elif name.startswith(layers):
            found[name] = name
        elif name.startswith("mtp_layers.0."):
            module, dot, rest = name.removeprefix("mtp_layers.0.").partition(".")
            found[name] = f"mtp.{_SPECULATORS.get(module, f'layers.0.{module}')}{dot}{rest}"
    return found
