"""A checkpoint's chat template, rendered in Jinja's sandbox with what `transformers` gives it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from .checkpoint import CHAT_TEMPLATE, Checkpoint
from .tokenizer import Tokenizer


class Turn(NamedTuple):
    role: str
    content: str


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate | None":
        """Its own file comes first, and then the tokenizer's config."""
        source = tokenizer.settings.get("chat_template")
        if isinstance(source, list):
            source = {each.get("name"): each.get("template") for each in source}.get("default")
        # Offline, a repository may not be able to say that it lacks the file.
        with suppress(ConnectionError):
            if path := checkpoint.optional(CHAT_TEMPLATE):
                source = path.read_text("utf-8")
        return cls(source, tokenizer.named_tokens()) if source else None

    def render(self, turns: Sequence[Turn], opens_answer: bool) -> str:
        """With `opens_answer`, the text ends where the assistant begins to write."""
        given = {"messages": [turn._asdict() for turn in turns], "tools": None, "documents": None}
        try:
            return self._template.render(**self._special_tokens, **given, add_generation_prompt=opens_answer)
        except Exception as error:  # A template can do whatever its expressions can.
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        # `generation` only marks the assistant's text for training. `with` is a block that does nothing.
        return environment.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", self._source))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
