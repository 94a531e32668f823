"""A checkpoint on disk or on the hub: its config, tensors and tokenizer, and pruned copies of it."""
