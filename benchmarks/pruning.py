"""What pruning saves, and what it costs.

python benchmarks/pruning.py heads [MODEL]                 0, 25, 50 and 75% of each layer's heads removed
python benchmarks/pruning.py flops FIT TEST [--out DIR]    prune a classifier on FIT; then `accuracy` and `time`
python benchmarks/pruning.py accuracy DIR TEST             the whole and the pruned classifier's accuracy
python benchmarks/pruning.py time DIR                      their forward passes

FIT and TEST are files of prompts whose answers are labels. The default classifier is DistilBERT's for SST-2.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
from measure import machine, report, typical

import jax_headgate as hg
from jax_headgate._networks.padded import Padded
from jax_headgate._parts import NOTHING

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@jax.jit
def last_logits(model, tokens):
    """Compute only the last token's logits, or the output matrix would be a third of the work."""
    stream = model._network.tower(Padded(tokens, tokens > 0, 0 * tokens), None, NOTHING)
    return model._network.readout(stream[:, -1])


def remove_heads(name):
    whole = hg.load_model(name)
    tokens = np.random.default_rng(0).integers(1000, 20000, (4, 128))

    fractions, models, sizes = (0, 0.25, 0.5, 0.75), [], []
    for fraction in fractions:
        layers = whole.layout.layers
        heads = [layer.name_of(head) for layer in layers for head in layer.heads[: round(fraction * len(layer.heads))]]
        with tempfile.TemporaryDirectory() as scratch:
            models.append(hg.load_model(hg.prune(whole, heads, scratch)))
            sizes.append(sum(file.stat().st_size for file in Path(scratch).glob("*.safetensors")))
    flops = [last_logits.lower(model, tokens).cost_analysis()["flops"] for model in models]
    times = typical(*(lambda model=model: last_logits(model, tokens) for model in models), seconds=20)

    print(f"{name}, {tokens.shape} tokens\nremoved  size, MB  FLOPs saved  forward, ms  time saved")
    for fraction, size, work, seconds in zip(fractions, sizes, flops, times):
        less_work, less_time = 1 - work / flops[0], 1 - seconds / times[0]
        print(f"{fraction:7.0%} {size / 1e6:9.0f} {less_work:12.0%} {seconds * 1e3:12.0f} {less_time:11.0%}")


def fit(whole, prompts, folder):
    """Do what `headgate prune MODEL PROMPTS --parts head,neuron --flops 0.6` does."""
    chosen = hg.least_important(whole.experiment(prompts, parts="head,neuron", progress=True), flops=0.6)
    print(chosen)
    return hg.load_model(hg.prune(whole, chosen.heads, folder, scales=chosen.details["scales"]))


def compare_accuracy(whole, pruned, prompts):
    # With every gate at 1, `ablate` needs only its baseline, which runs in batches.
    experiments = [model.experiment(prompts, metric="accuracy") for model in (whole, pruned)]
    before, after = (hg.ablate(each, []).baseline_per_example for each in experiments)
    lost, error = 100 * (before - after).mean(), 100 * (before - after).std(ddof=1) / np.sqrt(len(before))
    print(f"{len(before)} rows: {before.mean():.2%} right before, and {after.mean():.2%} after")
    report("accuracy lost", f"{lost:.2f} points (standard error {error:.2f})", "at most 1.5", lost <= 1.5)


def compare_time(whole, pruned):
    # Most sentences of SST-2 have fewer than 32 tokens.
    tokens = np.random.default_rng(0).integers(1000, 20000, (16, 32))
    before, after = typical(lambda: whole(tokens), lambda: pruned(tokens), seconds=20)
    measured = f"{before / after:.2f} times ({before * 1e3:.0f} ms, then {after * 1e3:.0f} ms)"
    report(f"speed on {tokens.shape} tokens", measured, "at least 1.4", before / after >= 1.4)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("heads").add_argument("model", nargs="?", default="openai-community/gpt2")
    for name, positional in {"flops": ("fit", "test"), "accuracy": ("folder", "test"), "time": ("folder",)}.items():
        command = commands.add_parser(name)
        for argument in positional:
            command.add_argument(argument)
        command.add_argument("--model", default=CLASSIFIER, help="the whole classifier")
        if name == "flops":
            command.add_argument("--out", help="a folder in which to keep the pruned classifier")
    return parser.parse_args()


def main():
    args = arguments()
    print(machine())
    if args.command == "heads":
        return remove_heads(args.model)
    whole = hg.load_model(args.model)
    # A model reads its tokenizer when it is first given text, so its folder must last until then.
    with tempfile.TemporaryDirectory() as scratch:
        pruned = fit(whole, args.fit, args.out or scratch) if args.command == "flops" else hg.load_model(args.folder)
        if args.command != "time":
            compare_accuracy(whole, pruned, args.test)
    if args.command != "accuracy":
        compare_time(whole, pruned)


if __name__ == "__main__":
    main()
