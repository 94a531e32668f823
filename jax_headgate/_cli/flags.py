"""The library's messages name Python arguments, in backticks. Here they become the command's flags."""

import json
import re
import shlex

_FLAGS = (
    "bos|columns|controls|devices|dtype|encoding|max_new_tokens|memory|metric|only|overwrite|parts|prompt|"
    "reference|restore|revision|seed|shard|steps|temperature|token_ids|top_p|verbatim|"
    "chat|chat_options|last_turn|stop|strength|scale|new_tokens_only|shots|pair|keep_correct|sample|labels|"
    "written|flops|rounds|full_size"
)


def with_flags(message: str) -> str:
    """Rewrite each Python argument in a message as the flag that a user of the command would type.

    >>> with_flags('raise `memory=`, or pass `dtype="bfloat16"`, `token_ids=True` or `columns={"answer": "a"}`')
    'raise --memory, or pass --dtype bfloat16, --token-ids or --columns answer=a'
    """
    return re.sub(rf"`({_FLAGS})=([^`]*)`", lambda found: _flag(*found.groups()), message)


def _flag(name: str, value: str) -> str:
    # The command takes one chat option at a time.
    flag = "--chat-option" if name == "chat_options" else "--" + name.replace("_", "-")
    if value in ("", "True"):
        return flag
    try:
        parsed = json.loads(value)
    except ValueError:
        return f"`{name}={value}`"  # A user's own text.
    if isinstance(parsed, dict):
        parsed = ",".join(f"{ours}={yours}" for ours, yours in parsed.items())
    return f"{flag} {shlex.quote(str(parsed))}"
