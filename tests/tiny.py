"""Tiny checkpoints with seeded random weights, and the prompts that `data/make_tiny.py` ran on them."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DATA = Path(__file__).parent / "data"
VOCABULARY = ["[UNK]", "</s>", "<s>", "[MASK]", *(f"w{i}" for i in range(4, 24))]


def stored(name):
    return json.loads((DATA / "tiny" / f"{name}.json").read_text())


def stored_parts(name):
    return json.loads((DATA / "parts" / f"{name}.json").read_text())


def families():
    """One checkpoint of each."""
    return sorted(path.stem for path in (DATA / "parts").glob("*.json"))


def names():
    return sorted(path.stem for path in (DATA / "tiny").glob("*.json"))


def weights(shapes):
    made = {}
    for name, shape in shapes.items():
        # RandomState's stream is frozen, unlike a Generator's.
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_scale = len(shape) == 1 and name.endswith("weight")
        made[name] = (is_scale + 0.25 * values).astype(np.float32)
    return made


def write(folder, config, shapes, shards=1):
    """A checkpoint whose tokenizer knows the words `w4` to `w23`, each as its number."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = weights(shapes)
    files = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    model = {
        "type": "WordLevel",
        "vocab": {word: i for i, word in enumerate(VOCABULARY)},
        "unk_token": "[UNK]",
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def rows(task):
    """Mixed lengths, shared beginnings, and counterfactuals that differ early, late and not at all."""
    prompts = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 12], [13, 14, 15, 16, 17], [5, 6, 7, 8, 18, 19]]
    others = [[5, 6, 7, 8, 20, 10, 11], [21, 6, 7, 12], [13, 14, 15, 16, 17], [5, 6, 22, 8, 18, 23]]
    right, wrong = [[4, 9, 6], [7], [8, 8], [4]], [[4, 10], [11, 5], [9], [20]]
    if task == "masked":
        prompts, others = ([[*ids[:2], 3, *ids[2:]] for ids in side] for side in (prompts, others))
        right, wrong = [[4], [7], [8], [4]], [[10], [11], [9], [20]]
    if task == "classifier":
        right, wrong = [[0], [1], [2], [0]], [[1], [2], [0], [2]]
    columns = "prompt", "counterfactual", "answer", "wrong_answer"
    return [dict(zip(columns, row)) for row in zip(prompts, others, right, wrong)]
