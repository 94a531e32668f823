"""A checkpoint's tokenizer, the same under `tokenizers` 0.2x and 1.0."""

import json
from pathlib import Path
from typing import Any

Ids = tuple[int, ...]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        try:
            settings = folder / "tokenizer_config.json"
            self._settings = json.loads(settings.read_bytes()) if settings.is_file() else {}
            if (folder / "tokenizer.json").is_file():
                description = json.loads((folder / "tokenizer.json").read_bytes())
            elif (folder / "vocab.txt").is_file():
                description = _word_pieces(folder / "vocab.txt", self._settings)
            else:
                raise FileNotFoundError("it has no tokenizer.json or vocab.txt")
            # A saved tokenizer may remember how it last padded, or cut long text.
            tokenizer: Any = tokenizers.Tokenizer.from_str(
                json.dumps({**description, "padding": None, "truncation": None})
            )
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # `tokenizers` raises plain exceptions.
            raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._pairs_as_tuple = self._tokenizer is not tokenizer
        self.unknown: int | None = self.special("unk_token", "[UNK]", "<unk>")

    def special(self, setting: str, *usual: str) -> int | None:
        """The id of the token that the settings name, else of the first of `usual` that exists."""
        named = self._settings.get(setting)
        names = [named["content"] if isinstance(named, dict) else named] if named else usual
        return next((id_ for id_ in map(self._tokenizer.token_to_id, names) if id_ is not None), None)

    def encode(self, text: str, pair: str | None = None) -> tuple[Ids, Ids]:
        """Ids with the tokenizer's special tokens, and each one's segment."""
        inputs = [text] if pair is None else [(text, pair)] if self._pairs_as_tuple else [text, pair]
        encoding = self._tokenizer.encode(*inputs)
        return tuple(map(int, encoding.ids)), tuple(map(int, encoding.type_ids))

    def bare(self, text: str) -> Ids:
        """Ids with no special tokens added."""
        return tuple(map(int, self._tokenizer.encode(text, add_special_tokens=False).ids))

    def decode(self, ids: Ids) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def continuation(self, prompt: str, answer: str) -> Ids:
        """The answer's tokens after the prompt's own."""
        before, both = self.bare(prompt), self.bare(prompt + answer)
        if both[: len(before)] == before:
            return both[len(before) :]
        # Written together they merge into other tokens, as "17" and "33" may. Tokenised alone, the answer
        # may gain a word-start marker, which a line break before it absorbs.
        skipped = len(self.bare("\n"))
        for ids in (self.bare(answer), self.bare("\n" + answer)[skipped:]):
            if self.decode(before + ids) == self.decode(both):
                return ids
        raise ValueError(f"{answer!r} cannot be tokenised apart from its prompt: end the prompt at a token's end")


def _word_pieces(vocabulary: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What `tokenizer.json` would hold, for a BERT checkpoint that has only `vocab.txt`."""
    ids = {word: i for i, word in enumerate(vocabulary.read_text("utf-8").removesuffix("\n").split("\n"))}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specials = [word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in ids]
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[word], "content": word, **flags} for word in specials],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", ids["[SEP]"]],
            "cls": ["[CLS]", ids["[CLS]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
