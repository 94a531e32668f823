"""Write `chats.json`: the ids that `transformers` gives for each of `chat_cases`, without and with its answer.

PYTHONPATH=tests python tests/data/make_chats.py
"""

import json
import tempfile
from pathlib import Path

import transformers
from chat_cases import ANSWER, TEMPLATES, TURNS, write

lines = []
for name in TEMPLATES:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(write(name, Path(folder)))
    opened = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True).input_ids
    whole = tokenizer.apply_chat_template([*TURNS, {"role": "assistant", "content": ANSWER}]).input_ids
    lines.append(f"{json.dumps(name)}: {json.dumps({'opened': opened, 'whole': whole})}")
Path(__file__).with_name("chats.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
