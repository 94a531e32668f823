"""Combine a checkpoint's tokenizer files into one description for `tokenizers`, as `transformers` 5 would read them.

`tokenizer.json` looks complete, but for most models `transformers` takes only its vocabulary. It rebuilds the rest
from the class that `tokenizer_config.json` names, and from that file's settings. For example, a `BertTokenizer` with
`do_lower_case` lowers the case, whatever normalizer `tokenizer.json` has.

Each such class has a *recipe* here. That is a function from the files to the parts of a `tokenizer.json`: its model,
normalizer, pre-tokenizer, post-processor and decoder.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .config import Setting, read_json

Json = dict[str, Setting]
# An item of a post-processor's template is a special token's text and id, or else "A" or "B" for a sentence.
_Item = tuple[str, int] | str

# This gives the tokenizer class for each `model_type`, for checkpoints that declare none.
_CLASS_OF_MODEL = {
    "bert": "Bert",
    "distilbert": "Bert",
    "gemma": "Gemma",
    "gemma2": "Gemma",
    "gemma3": "Gemma",
    "gemma3_text": "Gemma",
    "gpt2": "GPT2",
    "gpt_neo": "GPT2",
    "gpt_neox": "GPTNeoX",
    "gptj": "GPT2",
    "opt": "GPT2",
    "qwen2": "Qwen2",
    "qwen3": "Qwen2",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_moe": "Qwen2",
    "qwen3_next": "Qwen2",
    "roberta": "Roberta",
    "t5": "T5",
    "whisper": "Whisper",
    "xlm-roberta": "XLMRoberta",
}
# `transformers` ignores the class that these kinds of model declare. `None` means that `tokenizer.json` is used as is.
_OVERRULED = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
    **dict.fromkeys(("ministral", "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3", "phi3")),
}
# These classes have no recipe, and use `tokenizer.json` as it is.
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerFiles:
    """The tokenizer files of the checkpoint in `folder`, whose `config.json` is `config`.

    Attributes:
        settings: the contents of `tokenizer_config.json`, with the special tokens that older checkpoints keep apart.
        saved: the contents of `tokenizer.json`, which are empty if there is no such file.
        model: the vocabulary and its `type`, in the form that `tokenizer.json` has under `model`.
        added: the added tokens, by their text. `description` fills this in.
    """

    def __init__(self, folder: Path, config: Mapping[str, Setting]) -> None:
        self._folder = folder
        self.settings = self._optional("tokenizer_config.json")
        if "added_tokens_decoder" not in self.settings:
            self.settings |= self._optional("special_tokens_map.json")
        for name in ("split_special_tokens", "fix_mistral_regex"):
            if self.settings.get(name):
                raise ValueError(f"the setting {name} in tokenizer_config.json is not implemented")

        self.saved = self._optional("tokenizer.json")
        if self.saved:
            # The post-processor in that file has the last word on these.
            self.settings |= {"add_bos_token": None, "add_eos_token": None}
        self.model = self._model()
        self._recipe = self._choose_recipe(config)
        self.added: dict[str, Json] = {}

    def description(self) -> Json:
        """Return what `tokenizer.json` would hold if `transformers` loaded these files and saved them again."""
        self._add_listed_tokens()
        if self._recipe is None:
            self._add_named_tokens()
            parts = self.saved
        else:
            self.settings = {**_usual_names(self._recipe), **self.settings}
            self._add_named_tokens()
            parts = {"model": self.model, "post_processor": self.saved.get("post_processor"), **self._recipe(self)}
        added = sorted(self.added.values(), key=lambda token: token["id"])
        # A saved tokenizer may remember how it last padded or truncated, and must do neither to our prompts.
        return {"version": "1.0", **parts, "added_tokens": added, "padding": None, "truncation": None}

    def name_of(self, role: str) -> str | None:
        """Return the text of the special token with a role such as `"mask_token"`, if the settings name one."""
        named = self.settings.get(role)
        return named["content"] if isinstance(named, dict) else named

    def token(self, role: str) -> tuple[str, int]:
        """Return the text and the id of a special token that a recipe cannot do without."""
        name = self.name_of(role)
        if name not in self.added:
            raise ValueError(f"it has no {role}")
        return name, self.added[name]["id"]

    def _optional(self, name: str) -> Json:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}

    def _model(self) -> Json:
        """Read the vocabulary from whichever files hold it."""
        folder = self._folder
        if self.saved:
            model = self.saved["model"]
            # Old files do not give their model's type, so it is inferred. A type that is given overrides this.
            if "merges" in model:
                kind = "BPE"
            elif isinstance(model["vocab"], list):
                kind = "Unigram"
            else:
                kind = "WordPiece"
            return {"type": kind, **model}
        if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
            merges = [line.split(" ") for line in _lines(folder / "merges.txt") if not line.startswith("#version")]
            return {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges}
        if (folder / "vocab.txt").is_file():
            return {"type": "WordPiece", "vocab": {word: i for i, word in enumerate(_lines(folder / "vocab.txt"))}}
        raise ValueError(
            "it has no tokenizer.json, vocab.txt, or vocab.json and merges.txt; to write the first, load the "
            "tokenizer with `transformers` and call its `save_pretrained`"
        )

    def _choose_recipe(self, config: Mapping[str, Setting]) -> Callable[["TokenizerFiles"], Json] | None:
        """Return the recipe of the tokenizer's class, or `None` if `tokenizer.json` is to be used as it is."""
        model_type = config.get("model_type", "")
        declared = self.settings.get("tokenizer_class") or config.get("tokenizer_class")
        name = _CLASS_OF_MODEL.get(model_type)
        if declared:
            name = declared.removesuffix("Fast").removesuffix("Tokenizer")
        name = _OVERRULED.get(model_type, name)
        if name is not None and name not in (*_RECIPES, *_PLAIN_CLASSES):
            raise ValueError(
                f"the tokenizer class {declared} is not implemented; if tokenizer.json alone describes it, set "
                "tokenizer_class to PreTrainedTokenizerFast in a copy of tokenizer_config.json"
            )
        # A recipe would make nonsense of a vocabulary of another kind. `tokenizer.json` must then describe it.
        if name in _RECIPES:
            recipe, kind, byte_level = _RECIPES[name]
            saved_byte_level = "ByteLevel" in str([self.saved.get("pre_tokenizer"), self.saved.get("decoder")])
            if kind == self.model["type"] and (not self.saved or byte_level == saved_byte_level):
                return recipe
        if not self.saved:
            raise ValueError(f"it has no tokenizer.json, and its vocabulary is not one for the class {name}")
        return None

    def _add_listed_tokens(self) -> None:
        """Collect the added tokens that the files list with their ids. Later sources override earlier ones.

        An added token is matched in the text before anything else, and so is never split.
        """
        # Newer checkpoints list them all in this setting, by id.
        by_id = self.settings.get("added_tokens_decoder")
        tokens = []
        if by_id is None:
            specials = {token["content"] for token in self._named_tokens()}
            for content, id_ in self._optional("added_tokens.json").items():
                tokens.append({"id": id_, "content": content, "special": content in specials})
        if by_id is None or self._recipe is None:
            tokens += self.saved.get("added_tokens", [])
        tokens += [{**token, "id": int(id_)} for id_, token in (by_id or {}).items()]
        self.added = {token["content"]: _with_flags(token) for token in tokens}

    def _add_named_tokens(self) -> None:
        """Add the special tokens that the settings name, but that no file lists as added.

        Each gets its id in the vocabulary, or else the next id that is free.
        """
        vocabulary = self.model["vocab"]
        if isinstance(vocabulary, list):  # A Unigram model lists pieces with their scores.
            vocabulary = {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
        for token in self._named_tokens():
            content = token["content"]
            if content not in self.added:
                next_free_id = max([len(vocabulary), *(known["id"] + 1 for known in self.added.values())])
                self.added[content] = _with_flags({**token, "id": vocabulary.get(content, next_free_id)})

    def _named_tokens(self) -> Iterator[Json]:
        """Yield the special tokens that the settings name, in the order in which new ones are numbered."""
        settings = self.settings
        roles = dict.fromkeys([*_ROLES, *(name for name in settings if name.endswith("_token"))])
        others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        if isinstance(others, dict):
            others = others.values()
        # A role may be unset, or be a flag such as `add_bos_token`. Those are passed over.
        for token in (*map(settings.get, roles), *others):
            if isinstance(token, str):
                yield {"content": token, "special": True}
            elif isinstance(token, dict):
                yield {**token, "special": True}


def _lines(path: Path) -> list[str]:
    # `splitlines` would also split at characters that may be tokens.
    return path.read_text("utf-8").removesuffix("\n").split("\n")


def _with_flags(token: Json) -> Json:
    """Return an added token with every flag that `tokenizers` requires, using defaults for those that it lacks."""
    special = bool(token.get("special"))
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    flags = {name: token.get(name, default) for name, default in defaults.items()}
    return {"id": token["id"], "content": token["content"], **flags}


def _template(single: list[_Item], pair: list[_Item], segment_from: int | None = None) -> Json:
    """Make a post-processor that puts special tokens around one sentence, or around a pair.

    The items of `pair` from the index `segment_from` on are in segment 1. By default, all are in segment 0.
    """
    if segment_from is None:
        segment_from = len(pair)

    def piece(item: _Item, segment: int) -> Json:
        if isinstance(item, str):
            return {"Sequence": {"id": item, "type_id": segment}}
        return {"SpecialToken": {"id": item[0], "type_id": segment}}

    specials = dict(item for item in (*single, *pair) if not isinstance(item, str))
    return {
        "type": "TemplateProcessing",
        "single": [piece(item, 0) for item in single],
        "pair": [piece(item, int(index >= segment_from)) for index, item in enumerate(pair)],
        "special_tokens": {name: {"id": name, "ids": [id_], "tokens": [name]} for name, id_ in specials.items()},
    }


def _bpe(files: TokenizerFiles, **options: Setting) -> Json:
    return {"type": "BPE", "vocab": files.model["vocab"], "merges": files.model["merges"], **options}


def _metaspace(prepend: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": split}


def _byte_fallback_decoder(*last: Json) -> Json:
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    return {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *last]}


def _gpt2(files: TokenizerFiles) -> Json:
    prefix = bool(files.settings.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": True}
    parts = {"model": _bpe(files), "pre_tokenizer": byte_level, "decoder": byte_level}
    before = [files.token("bos_token")] if files.settings.get("add_bos_token") else []
    after = [files.token("eos_token")] if files.settings.get("add_eos_token") else []
    if before or after:
        parts["post_processor"] = _template([*before, "A", *after], [*before, "A", *after, *before, "B", *after])
    return parts


def _gpt_neox(files: TokenizerFiles) -> Json:
    # The saved post-processor is dropped, unless `_gpt2` makes one of its own.
    return {"post_processor": None, **_gpt2(files), "normalizer": {"type": "NFC"}}


def _qwen2(files: TokenizerFiles, word: str = _QWEN_WORDS) -> Json:
    parts = _gpt2(files)
    words = {"type": "Split", "pattern": {"Regex": word}, "behavior": "Isolated", "invert": False}
    steps = [words, {**parts["pre_tokenizer"], "use_regex": False}]
    return {**parts, "normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _qwen3_5(files: TokenizerFiles) -> Json:
    # Combining marks, such as the vowels of Hindi, count as letters of a word.
    word = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
    return _qwen2(files, word)


def _roberta(files: TokenizerFiles) -> Json:
    first, end = files.token("cls_token"), files.token("sep_token")
    return {**_gpt2(files), "post_processor": _template([first, "A", end], [first, "A", end, end, "B", end])}


def _llama(files: TokenizerFiles) -> Json:
    prefix = files.settings.get("add_prefix_space") is not False
    if not prefix:
        prepend = "never"
    elif files.settings.get("legacy"):
        prepend = "always"  # This also marks the start of a word after each special token.
    else:
        prepend = "first"
    # Decoding removes the space that was put first.
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefix else []
    return {
        "model": _bpe(files, fuse_unk=True, byte_fallback=True),
        "pre_tokenizer": _metaspace(prepend, split=False),
        "decoder": _byte_fallback_decoder(*strip),
    }


def _gemma(files: TokenizerFiles) -> Json:
    return {
        "model": _bpe(files, fuse_unk=True, byte_fallback=True, unk_token=files.name_of("unk_token")),
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": _byte_fallback_decoder(),
    }


def _unigram(files: TokenizerFiles, unknown: int, prepend: str) -> Json:
    """Describe a SentencePiece Unigram tokenizer, whose unknown token has the id `unknown`.

    It splits at whitespace first, so that a run of whitespace, or any at the end, gives no token of its own.
    """
    # Of the saved normalizers, only SentencePiece's precompiled table of characters is kept.
    saved = files.saved.get("normalizer") or {}
    tables = [each for each in saved.get("normalizers", [saved]) if each.get("type") == "Precompiled"]
    metaspace = _metaspace(prepend, split=True)
    return {
        "model": {"type": "Unigram", "vocab": files.model["vocab"], "unk_id": unknown, "byte_fallback": False},
        "normalizer": tables[0] if tables else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": metaspace,
    }


def _t5(files: TokenizerFiles) -> Json:
    end = files.token("eos_token")
    parts = _unigram(files, unknown=2, prepend="always")
    return {**parts, "post_processor": _template(["A", end], ["A", end, "B", end])}


def _xlm_roberta(files: TokenizerFiles) -> Json:
    first, end = files.token("bos_token"), files.token("eos_token")
    prepend = "always" if files.settings.get("add_prefix_space", True) else "never"
    parts = _unigram(files, unknown=3, prepend=prepend)
    return {**parts, "post_processor": _template([first, "A", end], [first, "A", end, end, "B", end])}


def _bert(files: TokenizerFiles) -> Json:
    settings, first, end = files.settings, files.token("cls_token"), files.token("sep_token")
    return {
        "model": {
            "type": "WordPiece",
            "vocab": files.model["vocab"],
            "unk_token": files.name_of("unk_token"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _template([first, "A", end], [first, "A", end, "B", end], segment_from=3),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


# For each tokenizer class, this gives its recipe, the type of its vocabulary, and whether that is byte-level.
_RECIPES = {
    "Bert": (_bert, "WordPiece", False),
    "DistilBert": (_bert, "WordPiece", False),
    "Gemma": (_gemma, "BPE", False),
    "GPT2": (_gpt2, "BPE", True),
    "GPTNeoX": (_gpt_neox, "BPE", True),
    "Llama": (_llama, "BPE", False),
    "Qwen2": (_qwen2, "BPE", True),
    "Qwen3_5": (_qwen3_5, "BPE", True),
    "Roberta": (_roberta, "BPE", True),
    "T5": (_t5, "Unigram", False),
    "Whisper": (_gpt2, "BPE", True),
    "XLMRoberta": (_xlm_roberta, "Unigram", False),
}


def _usual_names(recipe: Callable[[TokenizerFiles], Json]) -> dict[str, str]:
    """Return a class's default special tokens by their roles, for settings that do not name them."""
    # Each line is in the order of `_ROLES`: bos, eos, unk, sep, pad, cls, mask. A `-` means that there is none.
    names: dict[object, str] = {
        _bert: "- - [UNK] [SEP] [PAD] [CLS] [MASK]",
        _gemma: "<bos> <eos> <unk> - <pad> - <mask>",
        _gpt2: "<|endoftext|> <|endoftext|> <|endoftext|>",
        _gpt_neox: "<|endoftext|> <|endoftext|> <|endoftext|> - <|padding|>",
        _llama: "<s> </s> <unk>",
        _qwen2: "- <|endoftext|> <|endoftext|> - <|endoftext|>",
        _qwen3_5: "- <|endoftext|> <|endoftext|> - <|endoftext|>",
        _roberta: "<s> </s> <unk> </s> <pad> <s> <mask>",
        _t5: "- </s> <unk> - <pad>",
        _xlm_roberta: "<s> </s> <unk> </s> <pad> <s> <mask>",
    }
    return {role: name for role, name in zip(_ROLES, names[recipe].split()) if name != "-"}
