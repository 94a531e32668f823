"""Read a checkpoint's config, tensors and tokenizer, from disk or from the hub, and write pruned copies of it.

`files` finds a model's files, with `hub`, and `checkpoint` reads them, with `pickled` and `mxfp4` for those formats.
`adapted` presents a LoRA adapter, which `lora` reads, and its base as one checkpoint.

A family reads a `config`, and describes its network with the placeholders of `tensors`. `loading` fills those with
arrays, `pruned` uses them to cut heads and neurons out, and `edited` uses them to store weights that a user changed.

`tokenizer` loads what `recipes` describes, `chat` renders the chat template, and `preprocessor` finds the settings for
images and sounds.
"""
