"""BERT, RoBERTa and XLM-R, as masked language models and as classifiers."""

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Activation, Embedding, Norm, PostNorm, Readout
from ..network import Network, Tower


def class_labels(build: NetworkBuilder) -> tuple[str, ...]:
    """Read the name of each of a classifier's outputs."""
    config = build.config
    config.require("problem_type", "single_label_classification")
    names = config.get("id2label", None)
    if not names:
        names = {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    labels = tuple(str(names[key]) for key in sorted(names, key=int))
    if len(labels) < 2:
        raise ValueError("a classifier with one label is a regression, which is not implemented")
    return labels


def classifier(build: NetworkBuilder, tower: Tower, context: int, pooler: str, activation: str, output: str) -> Network:
    """Describe a sequence classifier: the dense layer `pooler` on the first token, and then `output` for the logits."""
    labels = class_labels(build)
    width = tower.embedding.tokens.shape[1]
    last = build.linear(output, width, len(labels))
    before = build.linear(pooler, width, width), Activation(activation)
    readout = Readout(before, last.weight, last.bias)
    return Network("classifier", tower, readout, context, labels=labels)


def masked(
    build: NetworkBuilder, tower: Tower, context: int, before: tuple[Norm, ...], decoder: str, bias: str
) -> Network:
    """Describe a masked language model: the layers `before`, and then the linear layer `decoder` for the logits.

    By default, the decoder's weight is tied to the token embeddings, and its bias to the tensor named `bias`.
    """
    tokens = tower.embedding.tokens
    weight = build.maybe_tied(f"{decoder}.weight", tokens, tied=True)
    own_bias = build.maybe_tied(f"{decoder}.bias", build.vector(bias, tokens.shape[0]), tied=True)
    return Network("masked", tower, Readout(before, weight, own_bias), context)


def _tower(build: NetworkBuilder, first_position: int) -> tuple[Tower, int, int, float]:
    """Describe the encoder. Returns it with its context length, its width and the epsilon of its norms."""
    config = build.config
    config.require("position_embedding_type", "absolute")
    width = config.get("hidden_size")
    n_heads = config.get("num_attention_heads")
    hidden = config.get("intermediate_size")
    n_positions = config.get("max_position_embeddings", 512)
    eps = config.get("layer_norm_eps", 1e-12)

    def block(i: int) -> Block:
        at = f"encoder.layer.{i}"
        up = build.linear(f"{at}.intermediate.dense", width, hidden)
        down = build.linear(f"{at}.output.dense", hidden, width)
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
    tower, context, width, eps = _tower(build, first_position=0)
    architecture = build.config.architecture("ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
    if architecture == "ForSequenceClassification":
        return classifier(build, tower, context, "pooler.dense", "tanh", "classifier")
    at = "cls.predictions"
    dense = build.linear(f"{at}.transform.dense", width, width)
    norm = build.layer_norm(f"{at}.transform.LayerNorm", width, eps)
    before = dense, build.activation("hidden_act", "gelu"), norm
    return masked(build, tower, context, before, f"{at}.decoder", f"{at}.bias")


@family("roberta")
@family("xlm-roberta")
def roberta(build: NetworkBuilder) -> Network:
    config = build.config
    # RoBERTa numbers its positions from just after the id of the padding token.
    tower, context, width, eps = _tower(build, first_position=config.get("pad_token_id", 1) + 1)
    if config.architecture("ForMaskedLM", "ForSequenceClassification") == "ForSequenceClassification":
        return classifier(build, tower, context, "classifier.dense", "tanh", "classifier.out_proj")
    before = (
        build.linear("lm_head.dense", width, width),
        Activation("gelu"),
        build.layer_norm("lm_head.layer_norm", width, eps),
    )
    return masked(build, tower, context, before, "lm_head.decoder", "lm_head.bias")
