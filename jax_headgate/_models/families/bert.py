"""BERT and RoBERTa, as masked language models and as classifiers."""

from typing import Any

import jax

from ..._pytrees import node
from ..blueprint import Blueprint, Tensor
from ..layers import MLP, Activation, Embedding, LayerNorm, Readout
from ..network import Block, Network, Tower


@node
class PostNorm:
    first: LayerNorm
    mlp: MLP
    second: LayerNorm

    def __call__(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = self.first(x + attended)
        return self.second(x + self.mlp(x))


def classifier(b: Blueprint, tower: Tower, context: int, pooler: str, activation: str, output: str) -> Network:
    """A dense layer on the first token, then a logit for each label."""
    b.require("problem_type", "single_label_classification")
    names = b.get("id2label", None) or {str(i): f"LABEL_{i}" for i in range(b.get("num_labels", 2))}
    labels = tuple(str(names[key]) for key in sorted(names, key=int))
    if len(labels) < 2:
        raise ValueError("a classifier with one label is a regression, which is not implemented")
    width = tower.embedding.tokens.shape[1]
    last = b.linear(output, width, len(labels))
    readout = Readout((b.linear(pooler, width, width), Activation(activation)), last.weight, last.bias)
    return Network("classifier", tower, readout, context, labels=labels)


def masked(b: Blueprint, tower: Tower, context: int, before: tuple[Any, ...], decoder: str, bias: str) -> Network:
    tokens = tower.embedding.tokens
    weight = b.maybe_tied(f"{decoder}.weight", tokens, True)
    own_bias = b.maybe_tied(f"{decoder}.bias", Tensor(bias, tokens.shape[:1]), True)
    return Network("masked", tower, Readout(before, weight, own_bias), context)


def _tower(b: Blueprint, first_position: int) -> tuple[Tower, int, int, float]:
    b.require("position_embedding_type", "absolute")
    width, n_heads, hidden = b.get("hidden_size"), b.get("num_attention_heads"), b.get("intermediate_size")
    n_positions, eps = b.get("max_position_embeddings", 512), b.get("layer_norm_eps", 1e-12)

    def block(i: int) -> Block:
        at = f"encoder.layer.{i}"
        up, down = (
            b.linear(f"{at}.intermediate.dense", width, hidden),
            b.linear(f"{at}.output.dense", hidden, width),
        )
        after = PostNorm(
            b.layer_norm(f"{at}.attention.output.LayerNorm", width, eps),
            MLP(up, b.activation("hidden_act", "gelu"), down),
            b.layer_norm(f"{at}.output.LayerNorm", width, eps),
        )
        at += ".attention"
        names = f"{at}.self.query", f"{at}.self.key", f"{at}.self.value", f"{at}.output.dense"
        return b.block(b.layer(i, n_heads, width // n_heads), names, after, width=width, n_heads=n_heads)

    embedding = Embedding(
        Tensor("embeddings.word_embeddings.weight", (b.get("vocab_size"), width)),
        Tensor("embeddings.position_embeddings.weight", (n_positions, width)),
        Tensor("embeddings.token_type_embeddings.weight", (b.get("type_vocab_size", 2), width)),
        b.layer_norm("embeddings.LayerNorm", width, eps),
        first_position=first_position,
    )
    tower = Tower(embedding, tuple(map(block, range(b.get("num_hidden_layers")))), causal=False)
    return tower, n_positions - first_position, width, eps


def bert(b: Blueprint) -> Network:
    tower, context, width, eps = _tower(b, 0)
    if b.architecture("ForMaskedLM", "ForPreTraining", "ForSequenceClassification") == "ForSequenceClassification":
        return classifier(b, tower, context, "pooler.dense", "tanh", "classifier")
    at = "cls.predictions"
    dense, norm = (
        b.linear(f"{at}.transform.dense", width, width),
        b.layer_norm(f"{at}.transform.LayerNorm", width, eps),
    )
    return masked(b, tower, context, (dense, b.activation("hidden_act", "gelu"), norm), f"{at}.decoder", f"{at}.bias")


def roberta(b: Blueprint) -> Network:
    tower, context, width, eps = _tower(b, b.get("pad_token_id", 1) + 1)
    if b.architecture("ForMaskedLM", "ForSequenceClassification") == "ForSequenceClassification":
        return classifier(b, tower, context, "classifier.dense", "tanh", "classifier.out_proj")
    before = (
        b.linear("lm_head.dense", width, width),
        Activation("gelu"),
        b.layer_norm("lm_head.layer_norm", width, eps),
    )
    return masked(b, tower, context, before, "lm_head.decoder", "lm_head.bias")
