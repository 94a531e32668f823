"""Tokenizers, changes to their files, and texts. `data/make_tokens.py` stores what `transformers` makes of them."""

import json
import shutil
import string

from jax_headgate._checkpoints.hub import Repository

TEXTS = [
    "Hello there, world!",
    " a leading space, two  spaces and a trailing one ",
    "Question: who came?\nAnswer:\n",
    "tabs\tand\r\nline ends\n\n  indented 12345 and  678",
    "The <extra_id_0> walks <extra_id_1>in the park",
    "the<s>cat</s> and <mask> a [MASK] one<sep>two <|endoftext|> the end",
    "Café, cafe\u0301, ÅNGSTRÖM, ﬁne, no\xa0break, “curly” — it's",
    "中国的首都是北京。 Привет 🙂",
    "",
]
PAIR = "Is it raining?", "It is wet. "
ADDED = {
    "added_tokens_decoder": {"50256": {"content": "<|endoftext|>", "special": True}, "50257": {"content": "<sep>"}}
}
NO_JSON = ["tokenizer.json"]

# By name: a checkpoint on the hub or a kind of tiny one, settings for its tokenizer's config, and files to remove.
CASES = {
    "gpt2": ("distilbert/distilgpt2", {}, []),
    "gpt2, prefix space": ("distilbert/distilgpt2", {"add_prefix_space": True}, []),
    "gpt2, added tokens": ("distilbert/distilgpt2", ADDED, []),
    "gpt2, named token": ("distilbert/distilgpt2", {"sep_token": "<sep>", "add_bos_token": True}, []),
    "gpt2, merges": ("distilbert/distilgpt2", {"add_bos_token": True}, NO_JSON),
    "pythia": ("EleutherAI/pythia-70m", {}, []),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", {}, []),
    "smollm2, plain class": ("HuggingFaceTB/SmolLM2-135M", {"tokenizer_class": "PreTrainedTokenizerFast"}, []),
    "t5": ("google-t5/t5-small", {}, []),
    "flan-t5": ("google/flan-t5-small", {}, []),
    "bert": ("google-bert/bert-base-uncased", {}, []),
    "bert, cased by its config": ("google-bert/bert-base-uncased", {"do_lower_case": False}, []),
    "multilingual bert": ("google-bert/bert-base-multilingual-cased", {}, []),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", {}, []),
    "roberta": ("FacebookAI/roberta-base", {}, []),
    "roberta, merges": ("FacebookAI/roberta-base", {"add_prefix_space": True}, NO_JSON),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", {}, []),
    "qwen2's class": ("HuggingFaceTB/SmolLM2-135M", {"tokenizer_class": "Qwen2Tokenizer"}, []),
    "qwen3.5's class": ("HuggingFaceTB/SmolLM2-135M", {"tokenizer_class": "Qwen3_5Tokenizer"}, []),
    "llama": ("llama", {"tokenizer_class": "LlamaTokenizer"}, []),
    "llama, legacy": ("llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, []),
    "llama, no prefix": ("llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, []),
    "mistral": ("mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}, []),
    "phi3": ("phi3", {"tokenizer_class": "LlamaTokenizer", "legacy": False}, []),
    "mixtral": ("mixtral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}, []),
    "gemma": ("gemma2", {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}, []),
}


def write(name, folder):
    """A case's config and tokenizer files."""
    source, settings, removed = CASES[name]
    if "/" in source:
        names = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]
        snapshot = Repository(source, None, names).folder
        for path in (path for pattern in names for path in snapshot.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    else:
        (folder / "config.json").write_text(json.dumps({"model_type": source}))
        (folder / "tokenizer.json").write_text(json.dumps(sentence_pieces()))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps((json.loads(config.read_text()) if config.exists() else {}) | settings))
    for file in removed:
        (folder / file).unlink()
    return folder


def sentence_pieces():
    """A tiny tokenizer, saved as Llama 2's was."""
    specials = ["<unk>", "<s>", "</s>"]
    merges = ["▁ t", "h e", "▁t he", "▁ a", "▁ ▁", "▁ c", "a t"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    pieces += [merge.replace(" ", "") for merge in merges]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start, first, second = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        *({"Sequence": {"id": s, "type_id": 0}} for s in "AB"),
    )
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": token, **flags} for i, token in enumerate(specials)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": merges,
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }
