"""Finding and reading what a model is made of: files, tensors, tokenizer, chat template."""
