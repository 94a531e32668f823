"""Write `tokens.json`: the ids that `transformers` gives for each of `tokenizer_cases`.

PYTHONPATH=tests python tests/data/make_tokens.py
"""

import json
import tempfile
from pathlib import Path

import tokenizer_cases
import transformers

lines = []
for name in tokenizer_cases.CASES:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_cases.write(name, Path(folder)))
    pair = tokenizer(*tokenizer_cases.PAIR, return_token_type_ids=True)
    ids = [tokenizer(text).input_ids for text in tokenizer_cases.TEXTS]
    lines.append(f"{json.dumps(name)}: {json.dumps({'ids': ids, 'pair': [pair.input_ids, pair.token_type_ids]})}")
Path(__file__).with_name("tokens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
