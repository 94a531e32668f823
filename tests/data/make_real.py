"""Store `transformers`' zero-ablation effects for real encoders and T5 models, on prompts of mixed length.

pip install torch transformers && python tests/data/make_real.py
"""

import torch
import transformers
from make_tiny import Runner, tiny, write

CLOZE = [
    {
        "prompt": "The capital of France is {}.",
        "pair": "It is a very large and old city.",
        "answer": "Paris",
        "wrong_answer": "London",
    },
    {
        "prompt": "She opened the {} and walked in.",
        "pair": "It was dark.",
        "answer": "door",
        "wrong_answer": "book",
    },
]
TRANSLATION = [
    {"prompt": "translate English to German: The house is small.", "answer": "Das Haus ist klein."},
    {"prompt": "translate English to French: Good morning", "answer": "Bonjour"},
]
MODELS = {
    "google-bert/bert-base-uncased": (transformers.AutoModelForMaskedLM, CLOZE),
    "FacebookAI/roberta-base": (transformers.AutoModelForMaskedLM, CLOZE),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, TRANSLATION),
    "google/flan-t5-small": (transformers.AutoModelForSeq2SeqLM, TRANSLATION),
}

torch.set_grad_enabled(False)
for name, (cls, texts) in MODELS.items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    runner = Runner(cls.from_pretrained(name, attn_implementation="eager").eval(), tokenizer.mask_token_id)
    texts = [{**row, "prompt": row["prompt"].format(tokenizer.mask_token)} for row in texts]
    rows = []
    for text in texts:
        encoded = tokenizer(text["prompt"], text.get("pair"))
        space = " " if runner.task == "masked" else ""
        answers = {
            key: tokenizer.encode(space + text[key], add_special_tokens=False) for key in text if "answer" in key
        }
        rows.append({"prompt": encoded["input_ids"], "segments": encoded.get("token_type_ids"), **answers})
    decoder = {"decoder_input_ids": torch.tensor([[0]])} if runner.task == "seq2seq" else {}
    results = {
        "logits": runner.model(torch.tensor([rows[0]["prompt"]]), **decoder).logits[0, :, ::997],
        "baseline": [runner.metric(row) for row in rows],
        "zero": runner.effects(rows),
    }
    write(tiny.DATA / "real" / f"{name.split('/')[1]}.json", results, model=name, rows=texts)
