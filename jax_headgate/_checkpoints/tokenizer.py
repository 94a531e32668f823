"""Load a checkpoint's tokenizer, and hide the differences between `tokenizers` 0.2x and 1.0."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .config import Setting
from .recipes import TokenizerFiles

Ids = tuple[int, ...]

_NO_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# A token may end one character and begin the next, so whole characters can lie this many tokens apart.
_MOST_TOKENS_OF_BYTES = 16


class Tokenizer:
    """Gives the token ids that `transformers` would for the checkpoint in `folder`, whose `config.json` is `config`."""

    def __init__(self, folder: Path, config: Mapping[str, Setting]) -> None:
        import tokenizers

        self._arguments = folder, config
        if not folder.is_dir():
            raise ValueError(
                f"cannot load the tokenizer, because the model's folder {folder} no longer exists; a model reads its "
                "tokenizer when it is first given text, so keep the folder until then"
            )
        try:
            files = TokenizerFiles(folder, config)
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(files.description()))
            # From version 1.0, a tokenizer is compiled before use.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            # The library numbers added tokens by itself, and the model knows them by the numbers that were saved.
            for content, token in files.added.items():
                if self._tokenizer.token_to_id(content) != token["id"]:
                    raise ValueError(f"the added token {content!r} cannot have the id {token['id']} that it lists")
        except Exception as error:  # `tokenizers` raises plain exceptions.
            raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from None
        self.settings = files.settings
        self.added_ids = {token["id"] for token in files.added.values()}
        # A compiled tokenizer takes a sentence pair as one tuple, and an older one as two arguments.
        self._pairs_as_tuple = self._tokenizer is not tokenizer
        self.unknown: int | None = self.special("unk_token", "[UNK]", "<unk>")

    def special(self, setting: str, *usual: str) -> int | None:
        """Return the id of a special token, such as `"mask_token"`, or `None` if there is none.

        If the settings do not name the token, it is the first of the `usual` spellings that is in the vocabulary.
        """
        named = self.settings.get(setting)
        if not named:
            spellings = usual
        elif isinstance(named, dict):
            spellings = (named["content"],)
        else:
            spellings = (named,)
        for spelling in spellings:
            id_ = self._tokenizer.token_to_id(spelling)
            if id_ is not None:
                return id_
        return None

    def named_tokens(self) -> dict[str, str]:
        """Return the text of each special token, by a name such as `bos_token`."""
        texts = {}
        for name, token in self.settings.items():
            text = token.get("content") if isinstance(token, dict) else token
            # Flags such as `add_bos_token` have the same ending, but are not text.
            if name.endswith("_token") and isinstance(text, str):
                texts[name] = text
        return texts

    def ordinary_ids(self, count: int) -> list[int]:
        """Return the ids below `count` that are ordinary text, and not added tokens or an embedding's spare rows."""
        return [id_ for id_ in range(count) if id_ not in self.added_ids and self._tokenizer.id_to_token(id_)]

    def encode(self, text: str, pair: str | None = None) -> tuple[Ids, Ids]:
        """Return the token ids, with the special tokens that the tokenizer adds, and each token's segment."""
        if pair is None:
            encoding = self._tokenizer.encode(text)
        elif self._pairs_as_tuple:
            encoding = self._tokenizer.encode((text, pair))
        else:
            encoding = self._tokenizer.encode(text, pair)
        return tuple(map(int, encoding.ids)), tuple(map(int, encoding.type_ids))

    def bare(self, text: str) -> Ids:
        """Return the token ids of a text, with no special tokens added."""
        return tuple(map(int, self._tokenizer.encode(text, add_special_tokens=False).ids))

    def decode(self, ids: Ids, special: bool = True) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=not special)

    def spell(self, id_: int) -> str:
        """Return one token's text for display. It keeps the word-start marker `▁`, which decoding would drop."""
        piece = self._tokenizer.id_to_token(id_) or ""
        return piece if "▁" in piece else self.decode((id_,))

    def spell_each(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token in a sequence, for display.

        A token may hold only some of a character's bytes, as is common in Chinese. Each such token is written as the
        text that it makes with its neighbours, and its place among them: `猫(1/2)`, `猫(2/2)`.
        """
        texts: list[str] = []
        while (start := len(texts)) < len(ids):
            alone = self.spell(ids[start])
            pieces = self._pieces_of_characters(ids[start:]) if _NO_CHARACTER in alone else []
            texts += pieces or [alone]
        return texts

    def _pieces_of_characters(self, ids: Sequence[int]) -> list[str]:
        """Label the fewest tokens at the start of `ids` that spell whole characters. There may be no such tokens."""
        for count in range(2, min(len(ids), _MOST_TOKENS_OF_BYTES) + 1):
            text = self.decode(tuple(ids[:count]))
            if _NO_CHARACTER not in text:
                return [f"{text}({number}/{count})" for number in range(1, count + 1)]
        return []

    def __reduce__(self) -> tuple[type, tuple[Path, Mapping[str, Setting]]]:
        return Tokenizer, self._arguments

    def continuation(self, prompt: str, answer: str) -> Ids:
        """Return the tokens that spell `answer` when they follow the prompt's own tokens."""
        prompt_ids = self.bare(prompt)
        joint_ids = self.bare(prompt + answer)
        if joint_ids[: len(prompt_ids)] == prompt_ids:
            return joint_ids[len(prompt_ids) :]
        # Written together, the two merge into other tokens, as "17" and "33" may. So we tokenise the answer alone. It
        # may then gain a word-start marker that adds a space, so we also try it after a line break, which absorbs that.
        alone = self.bare(answer)
        after_line_break = self.bare("\n" + answer)[len(self.bare("\n")) :]
        for ids in (alone, after_line_break):
            if self.decode(prompt_ids + ids) == self.decode(joint_ids):
                return ids
        raise ValueError(f"{answer!r} cannot be tokenised apart from its prompt: end the prompt at a token's end")
