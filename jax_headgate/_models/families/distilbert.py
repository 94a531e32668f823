"""DistilBERT, as a masked language model and as a classifier."""

from ..blueprint import Blueprint, Tensor
from ..layers import MLP, Embedding
from ..network import Block, Network, Tower
from .bert import PostNorm, classifier, masked

_EPS = 1e-12


def distilbert(b: Blueprint) -> Network:
    width, n_heads, hidden = b.get("dim"), b.get("n_heads"), b.get("hidden_dim")
    context, activation = b.get("max_position_embeddings", 512), b.activation("activation", "gelu")

    def block(i: int) -> Block:
        at = f"transformer.layer.{i}"
        after = PostNorm(
            b.layer_norm(f"{at}.sa_layer_norm", width, _EPS),
            MLP(
                b.linear(f"{at}.ffn.lin1", width, hidden),
                activation,
                b.linear(f"{at}.ffn.lin2", hidden, width),
            ),
            b.layer_norm(f"{at}.output_layer_norm", width, _EPS),
        )
        at += ".attention"
        names = f"{at}.q_lin", f"{at}.k_lin", f"{at}.v_lin", f"{at}.out_lin"
        return b.block(b.layer(i, n_heads, width // n_heads), names, after, width=width, n_heads=n_heads)

    embedding = Embedding(
        Tensor("embeddings.word_embeddings.weight", (b.get("vocab_size"), width)),
        Tensor("embeddings.position_embeddings.weight", (context, width)),
        norm=b.layer_norm("embeddings.LayerNorm", width, _EPS),
    )
    tower = Tower(embedding, tuple(map(block, range(b.get("n_layers")))), causal=False)
    if b.architecture("ForMaskedLM", "ForSequenceClassification") == "ForSequenceClassification":
        return classifier(b, tower, context, "pre_classifier", "relu", "classifier")
    before = (
        b.linear("vocab_transform", width, width),
        activation,
        b.layer_norm("vocab_layer_norm", width, _EPS),
    )
    return masked(b, tower, context, before, "vocab_projector", "vocab_projector.bias")
