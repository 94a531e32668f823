"""A checkpoint's tokenizer, the same under `tokenizers` 0.2x and 1.0."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .config import Setting
from .recipes import TokenizerFiles

Ids = tuple[int, ...]


class Tokenizer:
    def __init__(self, folder: Path, config: Mapping[str, Setting]) -> None:
        """`config` is the model's."""
        import tokenizers

        self._arguments = folder, config
        try:
            files = TokenizerFiles(folder, config)
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(files.description()))
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            # The library numbers added tokens by itself, and the model knows them by the numbers that were saved.
            for content, token in files.added.items():
                if self._tokenizer.token_to_id(content) != token["id"]:
                    raise ValueError(f"the added token {content!r} cannot have the id {token['id']} that it lists")
        except Exception as error:  # `tokenizers` raises plain exceptions.
            raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from None
        self.settings, self.added_ids = files.settings, {token["id"] for token in files.added.values()}
        self._pairs_as_tuple = self._tokenizer is not tokenizer
        self.unknown: int | None = self.special("unk_token", "[UNK]", "<unk>")

    def special(self, setting: str, *usual: str) -> int | None:
        """The id of the token that the settings name, else of the first of `usual` that exists."""
        named = self.settings.get(setting)
        names = [named["content"] if isinstance(named, dict) else named] if named else usual
        return next((id_ for id_ in map(self._tokenizer.token_to_id, names) if id_ is not None), None)

    def named_tokens(self) -> dict[str, str]:
        """The text of each special token, by a name such as `bos_token`."""
        named = {name: token for name, token in self.settings.items() if name.endswith("_token")}
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def ordinary_ids(self, count: int) -> list[int]:
        """Those below `count` that stand for text. A model may have spare rows, and special tokens."""
        return [id_ for id_ in range(count) if id_ not in self.added_ids and self._tokenizer.id_to_token(id_)]

    def encode(self, text: str, pair: str | None = None) -> tuple[Ids, Ids]:
        """Ids with the tokenizer's special tokens, and each one's segment."""
        inputs = [text] if pair is None else [(text, pair)] if self._pairs_as_tuple else [text, pair]
        encoding = self._tokenizer.encode(*inputs)
        return tuple(map(int, encoding.ids)), tuple(map(int, encoding.type_ids))

    def bare(self, text: str) -> Ids:
        """Ids with no special tokens added."""
        return tuple(map(int, self._tokenizer.encode(text, add_special_tokens=False).ids))

    def decode(self, ids: Ids, special: bool = True) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=not special)

    def spell(self, id_: int) -> str:
        """One token's text. Decoding would drop a word-start marker, and show a lone one as nothing."""
        piece = self._tokenizer.id_to_token(id_) or ""
        return piece if "▁" in piece else self.decode((id_,))

    def __reduce__(self) -> tuple[type, tuple[Path, Mapping[str, Setting]]]:
        return Tokenizer, self._arguments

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
