"""A checkpoint's tokenizer files as the one description that `tokenizers` loads, and as `transformers` 5 reads them.

`tokenizer.json` looks complete, but for most models `transformers` takes only its vocabulary. It rebuilds the rest
from the class that `tokenizer_config.json` names, and from that file's settings. Each class is a recipe here.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .config import Setting, read_json

Json = dict[str, Setting]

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
    "qwen3_moe": "Qwen2",
    "roberta": "Roberta",
    "t5": "T5",
    "xlm-roberta": "XLMRoberta",
}
# `transformers` distrusts the class that these kinds of model declare.
_OVERRULED = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("ministral", "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3", "phi3")),
}
# These use `tokenizer.json` as it is.
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerFiles:
    def __init__(self, folder: Path, config: Mapping[str, Setting]) -> None:
        """`config` is the model's."""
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
        """What `tokenizer.json` would hold if `transformers` saved it again."""
        self._add_tokens()
        if self._recipe is None:
            parts = self.saved
        else:
            self.settings = {**_usual_names(self._recipe), **self.settings}
            self._add_named_tokens()
            parts = {"model": self.model, "post_processor": self.saved.get("post_processor"), **self._recipe(self)}
        # A saved tokenizer may remember how it last padded, or cut long text.
        added = sorted(self.added.values(), key=lambda token: token["id"])
        return {"version": "1.0", **parts, "added_tokens": added, "padding": None, "truncation": None}

    def name_of(self, role: str) -> str | None:
        """The text of a special token, such as `"mask_token"`."""
        named = self.settings.get(role)
        return named["content"] if isinstance(named, dict) else named

    def token(self, role: str) -> tuple[str, int]:
        name = self.name_of(role)
        if name not in self.added:
            raise ValueError(f"it has no {role}")
        return name, self.added[name]["id"]

    def _optional(self, name: str) -> Json:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}

    def _model(self) -> Json:
        """The vocabulary, from whichever files hold it."""
        folder = self._folder
        if self.saved:
            model = self.saved["model"]
            # Old files do not say which kind they are.
            kind = "BPE" if "merges" in model else "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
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
        model_type = config.get("model_type", "")
        declared = self.settings.get("tokenizer_class") or config.get("tokenizer_class")
        name = declared.removesuffix("Fast").removesuffix("Tokenizer") if declared else _CLASS_OF_MODEL.get(model_type)
        name = _OVERRULED.get(model_type, name)
        if name is not None and name not in (*_RECIPES, *_PLAIN_CLASSES):
            raise ValueError(
                f"the tokenizer class {declared} is not implemented; if tokenizer.json alone describes it, set "
                "tokenizer_class to PreTrainedTokenizerFast in a copy of tokenizer_config.json"
            )
        recipe, kind, byte_level = _RECIPES.get(name or "", (None, None, False))
        # A recipe would make nonsense of a vocabulary of another kind, which then speaks for itself.
        saved_byte_level = "ByteLevel" in str([self.saved.get("pre_tokenizer"), self.saved.get("decoder")])
        if kind == self.model["type"] and (not self.saved or byte_level == saved_byte_level):
            return recipe
        if not self.saved:
            raise ValueError(f"it has no tokenizer.json, and its vocabulary is not one for the class {name}")
        return None

    def _add_tokens(self) -> None:
        """The tokens that are matched in text before anything else. Later sources override earlier ones."""
        decoder = self.settings.get("added_tokens_decoder")
        tokens = []
        if decoder is None:
            specials = {token["content"] for token in self._named_tokens()}
            for content, id_ in self._optional("added_tokens.json").items():
                tokens.append({"id": id_, "content": content, "special": content in specials})
        if decoder is None or self._recipe is None:
            tokens += self.saved.get("added_tokens", [])
        tokens += [{**token, "id": int(id_)} for id_, token in (decoder or {}).items()]
        self.added = {token["content"]: _with_flags(token) for token in tokens}
        if self._recipe is None:
            self._add_named_tokens()

    def _add_named_tokens(self) -> None:
        vocabulary = self.model["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
        for token in self._named_tokens():
            if token["content"] not in self.added:
                after_all = max([len(vocabulary), *(known["id"] + 1 for known in self.added.values())])
                self.added[token["content"]] = _with_flags({**token, "id": vocabulary.get(token["content"], after_all)})

    def _named_tokens(self) -> Iterator[Json]:
        settings = self.settings
        others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        roles = dict.fromkeys([*_ROLES, *(name for name in settings if name.endswith("_token"))])
        for token in (*map(settings.get, roles), *(others.values() if isinstance(others, dict) else others)):
            if isinstance(token, str | dict):
                yield {**(token if isinstance(token, dict) else {"content": token}), "special": True}


def _lines(path: Path) -> list[str]:
    # Not `splitlines`, which also splits at characters that may be tokens.
    return path.read_text("utf-8").removesuffix("\n").split("\n")


def _with_flags(token: Json) -> Json:
    special = bool(token.get("special"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"id": token["id"], "content": token["content"]} | {name: token.get(name, on) for name, on in flags.items()}


def _template(single: list[tuple[str, int] | str], pair: list[tuple[str, int] | str], segment_from: int = 99) -> Json:
    """A post-processor. A piece is a special token, or the sentence "A" or "B". Segment 1 starts at `segment_from`."""

    def piece(item: tuple[str, int] | str, segment: int) -> Json:
        kind, name = ("Sequence", item) if isinstance(item, str) else ("SpecialToken", item[0])
        return {kind: {"id": name, "type_id": segment}}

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
    return {"post_processor": None, **_gpt2(files), "normalizer": {"type": "NFC"}}


def _qwen2(files: TokenizerFiles) -> Json:
    parts = _gpt2(files)
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [words, {**parts["pre_tokenizer"], "use_regex": False}]
    return {**parts, "normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _roberta(files: TokenizerFiles) -> Json:
    first, end = files.token("cls_token"), files.token("sep_token")
    return {**_gpt2(files), "post_processor": _template([first, "A", end], [first, "A", end, end, "B", end])}


def _llama(files: TokenizerFiles) -> Json:
    prefix = files.settings.get("add_prefix_space") is not False
    # `legacy` also marks the start of a word after each special token.
    prepend = "never" if not prefix else "always" if files.settings.get("legacy") else "first"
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
    """Splitting at whitespace first means that a run of it, or any at the end, gives no token of its own."""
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
    return {**_unigram(files, 2, "always"), "post_processor": _template(["A", end], ["A", end, "B", end])}


def _xlm_roberta(files: TokenizerFiles) -> Json:
    first, end = files.token("bos_token"), files.token("eos_token")
    parts = _unigram(files, 3, "always" if files.settings.get("add_prefix_space", True) else "never")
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


# By class: its recipe, its kind of vocabulary, and whether that is of bytes.
_RECIPES = {
    "Bert": (_bert, "WordPiece", False),
    "DistilBert": (_bert, "WordPiece", False),
    "Gemma": (_gemma, "BPE", False),
    "GPT2": (_gpt2, "BPE", True),
    "GPTNeoX": (_gpt_neox, "BPE", True),
    "Llama": (_llama, "BPE", False),
    "Qwen2": (_qwen2, "BPE", True),
    "Roberta": (_roberta, "BPE", True),
    "T5": (_t5, "Unigram", False),
    "XLMRoberta": (_xlm_roberta, "Unigram", False),
}


def _usual_names(recipe: Callable[[TokenizerFiles], Json]) -> dict[str, str]:
    """A class's special tokens, where the settings name none. They are in the order of `_ROLES`; `-` is none."""
    names: dict[object, str] = {
        _bert: "- - [UNK] [SEP] [PAD] [CLS] [MASK]",
        _gemma: "<bos> <eos> <unk> - <pad> - <mask>",
        _gpt2: "<|endoftext|> <|endoftext|> <|endoftext|>",
        _gpt_neox: "<|endoftext|> <|endoftext|> <|endoftext|> - <|padding|>",
        _llama: "<s> </s> <unk>",
        _qwen2: "- <|endoftext|> <|endoftext|> - <|endoftext|>",
        _roberta: "<s> </s> <unk> </s> <pad> <s> <mask>",
        _t5: "- </s> <unk> - <pad>",
        _xlm_roberta: "<s> </s> <unk> </s> <pad> <s> <mask>",
    }
    return {role: name for role, name in zip(_ROLES, names[recipe].split()) if name != "-"}
