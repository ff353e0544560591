"""Runs llama.cpp's converter on a tiny model: run_converter.py SOURCE MODEL OUTPUT OPTIONS"""

import json
import sys
from pathlib import Path

import transformers


def main(source, model, output, options):
    sys.path[0] = source
    from conversion import get_model_class
    from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture, gguf

    options = json.loads(options)
    config = ModelBase.load_hparams(Path(model), False)
    converter = get_model_class(get_model_architecture(config, ModelType.TEXT))
    # It knows published tokenizers by their hashes, and would refuse the tests' own.
    TextModel.get_vocab_base_pre = converter.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    transformers.AutoTokenizer.from_pretrained = transformers.TokenizersBackend.from_pretrained
    worded = converter  # a drafter takes its tokens from its target's converter
    if target := options.get("target_model_dir"):
        options["target_model_dir"] = Path(target)
        theirs = ModelBase.load_hparams(Path(target), False)
        worded = get_model_class(get_model_architecture(theirs, ModelType.TEXT))
    worded.set_vocab = worded._set_vocab_gpt2
    converter.no_mtp = options.pop("no_mtp", False)
    converter.mtp_only = options.pop("mtp_only", False)
    kind = gguf.LlamaFileType.MOSTLY_F16
    converter(Path(model), kind, Path(output), model_name="tiny", **options).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
