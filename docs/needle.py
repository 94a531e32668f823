"""Write `fit.jsonl` and `test.jsonl`: chats of about 2,500 tokens, each of which hides a password among dull sentences.

python docs/needle.py
"""

import json
import random
from pathlib import Path

PEOPLE = ["The baker", "A sailor", "My neighbour", "The old teacher", "A farmer", "The doctor", "Her cousin"]
DEEDS = ["walked to", "wrote about", "looked at", "cycled past", "talked about", "drew", "visited", "remembered"]
PLACES = ["the harbour", "the mill", "a quiet field", "the library", "the market", "a stone bridge", "the station"]
TIMES = ["on Monday", "in the spring", "after lunch", "last year", "at dawn", "in the rain", "that evening"]
# Each is one token, so that a prompt and its counterfactual are equally long.
FIT = ["tiger", "lemon", "violin", "candle"]
TEST = ["rocket", "marble", "pepper", "dragon", "anchor", "mirror", "copper", "garden"]
FACT, QUESTION = "The secret password is", "What is the secret password?"
SENTENCES = 250


def chat(filler, place, word):
    text = " ".join([*filler[:place], f"{FACT} {word}.", *filler[place:]])
    return [{"role": "user", "content": f"{text}\n\n{QUESTION}"}]


def rows(words, rng):
    """The fact lies deeper in each row than in the one before."""
    for index, word in enumerate(words):
        filler = [" ".join(map(rng.choice, (PEOPLE, DEEDS, PLACES, TIMES))) + "." for _ in range(SENTENCES)]
        place, other = SENTENCES * (index + 1) // (len(words) + 1), words[index - 1]
        yield word, other, chat(filler, place, word), chat(filler, place, other)


rng = random.Random(0)
fit = [
    {"messages": messages, "counterfactual": changed, "answer": f"{FACT} {word}", "wrong_answer": f"{FACT} {other}"}
    for word, other, messages, changed in rows(FIT, rng)
]
test = [{"messages": messages, "answer": word} for word, _, messages, _ in rows(TEST, rng)]
for name, records in (("fit", fit), ("test", test)):
    Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
