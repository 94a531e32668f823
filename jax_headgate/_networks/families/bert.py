"""BERT, RoBERTa and XLM-R, as masked language models and as classifiers."""

from ..builder import NetworkBuilder, family
from ..layers import MLP, Activation, Embedding, Norm, PostNorm, Readout
from ..network import Block, Network, Tower


def classifier(build: NetworkBuilder, tower: Tower, context: int, pooler: str, activation: str, output: str) -> Network:
    """A dense layer on the first token, then a logit for each label."""
    config = build.config
    config.require("problem_type", "single_label_classification")
    names = config.get("id2label", None) or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    labels = tuple(str(names[key]) for key in sorted(names, key=int))
    if len(labels) < 2:
        raise ValueError("a classifier with one label is a regression, which is not implemented")
    width = tower.embedding.tokens.shape[1]
    last = build.linear(output, width, len(labels))
    readout = Readout((build.linear(pooler, width, width), Activation(activation)), last.weight, last.bias)
    return Network("classifier", tower, readout, context, labels=labels)


def masked(
    build: NetworkBuilder, tower: Tower, context: int, before: tuple[Norm, ...], decoder: str, bias: str
) -> Network:
    tokens = tower.embedding.tokens
    weight = build.maybe_tied(f"{decoder}.weight", tokens, True)
    own_bias = build.maybe_tied(f"{decoder}.bias", build.vector(bias, tokens.shape[0]), True)
    return Network("masked", tower, Readout(before, weight, own_bias), context)


def _tower(build: NetworkBuilder, first_position: int) -> tuple[Tower, int, int, float]:
    config = build.config
    config.require("position_embedding_type", "absolute")
    width, n_heads, hidden = (
        config.get("hidden_size"),
        config.get("num_attention_heads"),
        config.get("intermediate_size"),
    )
    n_positions, eps = config.get("max_position_embeddings", 512), config.get("layer_norm_eps", 1e-12)

    def block(i: int) -> Block:
        at = f"encoder.layer.{i}"
        up, down = (
            build.linear(f"{at}.intermediate.dense", width, hidden),
            build.linear(f"{at}.output.dense", hidden, width),
        )
        after = PostNorm(
            build.layer_norm(f"{at}.attention.output.LayerNorm", width, eps),
            MLP(up, build.activation("hidden_act", "gelu"), down),
            build.layer_norm(f"{at}.output.LayerNorm", width, eps),
        )
        at += ".attention"
        names = f"{at}.self.query", f"{at}.self.key", f"{at}.self.value", f"{at}.output.dense"
        return build.block(build.layer(i, n_heads, width // n_heads), names, after, width=width, n_heads=n_heads)

    embedding = Embedding(
        build.matrix("embeddings.word_embeddings.weight", config.get("vocab_size"), width),
        build.matrix("embeddings.position_embeddings.weight", n_positions, width),
        build.matrix("embeddings.token_type_embeddings.weight", config.get("type_vocab_size", 2), width),
        build.layer_norm("embeddings.LayerNorm", width, eps),
        first_position=first_position,
    )
    tower = Tower(embedding, tuple(map(block, range(config.get("num_hidden_layers")))), causal=False)
    return tower, n_positions - first_position, width, eps


@family("bert")
def bert(build: NetworkBuilder) -> Network:
    tower, context, width, eps = _tower(build, 0)
    if (
        build.config.architecture("ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
        == "ForSequenceClassification"
    ):
        return classifier(build, tower, context, "pooler.dense", "tanh", "classifier")
    at = "cls.predictions"
    dense, norm = (
        build.linear(f"{at}.transform.dense", width, width),
        build.layer_norm(f"{at}.transform.LayerNorm", width, eps),
    )
    return masked(
        build, tower, context, (dense, build.activation("hidden_act", "gelu"), norm), f"{at}.decoder", f"{at}.bias"
    )


@family("roberta")
@family("xlm-roberta")
def roberta(build: NetworkBuilder) -> Network:
    config = build.config
    tower, context, width, eps = _tower(build, config.get("pad_token_id", 1) + 1)
    if config.architecture("ForMaskedLM", "ForSequenceClassification") == "ForSequenceClassification":
        return classifier(build, tower, context, "classifier.dense", "tanh", "classifier.out_proj")
    before = (
        build.linear("lm_head.dense", width, width),
        Activation("gelu"),
        build.layer_norm("lm_head.layer_norm", width, eps),
    )
    return masked(build, tower, context, before, "lm_head.decoder", "lm_head.bias")
