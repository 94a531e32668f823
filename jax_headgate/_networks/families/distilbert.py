"""DistilBERT, as a masked language model and as a classifier."""

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Embedding, PostNorm
from ..network import Network, Tower
from .bert import classifier, masked

# DistilBERT's config has no setting for the epsilon of its norms.
_EPS = 1e-12


@family("distilbert")
def distilbert(build: NetworkBuilder) -> Network:
    config = build.config
    width = config.get("dim")
    n_heads = config.get("n_heads")
    hidden = config.get("hidden_dim")
    context = config.get("max_position_embeddings", 512)
    activation = build.activation("activation", "gelu")

    def block(i: int) -> Block:
        at = f"transformer.layer.{i}"
        after = PostNorm(
            build.layer_norm(f"{at}.sa_layer_norm", width, _EPS),
            MLP(
                build.linear(f"{at}.ffn.lin1", width, hidden),
                activation,
                build.linear(f"{at}.ffn.lin2", hidden, width),
            ),
            build.layer_norm(f"{at}.output_layer_norm", width, _EPS),
        )
        at += ".attention"
        names = f"{at}.q_lin", f"{at}.k_lin", f"{at}.v_lin", f"{at}.out_lin"
        return build.block(build.layer(i, n_heads, width // n_heads), names, after, width=width, n_heads=n_heads)

    embedding = Embedding(
        build.matrix("embeddings.word_embeddings.weight", config.get("vocab_size"), width),
        build.matrix("embeddings.position_embeddings.weight", context, width),
        norm=build.layer_norm("embeddings.LayerNorm", width, _EPS),
    )
    tower = Tower(embedding, tuple(map(block, range(config.get("n_layers")))), causal=False)
    if config.architecture("ForMaskedLM", "ForSequenceClassification") == "ForSequenceClassification":
        return classifier(build, tower, context, "pre_classifier", "relu", "classifier")
    before = (
        build.linear("vocab_transform", width, width),
        activation,
        build.layer_norm("vocab_layer_norm", width, _EPS),
    )
    return masked(build, tower, context, before, "vocab_projector", "vocab_projector.bias")
