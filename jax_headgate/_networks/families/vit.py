"""ViT, as a classifier or with no head. Other vision transformers share its embedding and its endings."""

from collections.abc import Sequence

import jax

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, After, Norm, PreNorm, Readout
from ..network import Network, Tower
from ..patches import NoClassifier, PatchEmbedding
from .bert import class_labels


def _pair(build: NetworkBuilder, setting: str, default: int) -> tuple[int, int]:
    """Read a height and a width, for which one number may stand."""
    value = build.config.get(setting, default)
    pair = tuple(value) if isinstance(value, list) else (value, value)
    if len(pair) != 2 or not all(isinstance(size, int) and size > 0 for size in pair):
        raise ValueError(f"the config setting {setting} must be a size, or a height and a width, not {value!r}")
    return pair


def patch_embedding(build: NetworkBuilder, width: int, default_patch: int, interpolates: bool) -> PatchEmbedding:
    size, patch = _pair(build, "image_size", 224), _pair(build, "patch_size", default_patch)
    n_channels = build.config.get("num_channels", 3)
    n_patches = (size[0] // patch[0]) * (size[1] // patch[1])
    at = "embeddings.patch_embeddings.projection"
    return PatchEmbedding(
        kernel=build.shaped(build.matrix(f"{at}.weight", width, n_channels), width, n_channels, *patch),
        bias=build.vector(f"{at}.bias", width),
        class_token=build.shaped(build.vector("embeddings.cls_token", width), 1, 1, width),
        positions=build.shaped(build.vector("embeddings.position_embeddings", width), 1, 1 + n_patches, width),
        trained_size=size,
        patch=patch,
        n_channels=n_channels,
        interpolates=interpolates,
    )


def vision_block(build: NetworkBuilder, index: int, width: int, norm: Norm, after: After) -> Block:
    """Describe a layer whose attention reads the stream through `norm`."""
    n_heads = build.config.get("num_attention_heads", 12)
    at = f"encoder.layer.{index}.attention"
    names = f"{at}.attention.query", f"{at}.attention.key", f"{at}.attention.value", f"{at}.output.dense"
    layer = build.layer(index, n_heads, width // n_heads)
    biases = build.config.get("qkv_bias", True), True
    return build.block(layer, names, after, width=width, n_heads=n_heads, biases=biases, norm=norm)


def with_classifier(build: NetworkBuilder, tower: Tower, before: Sequence[Norm], n_features: int) -> Network:
    labels = class_labels(build)
    last = build.linear("classifier", n_features, len(labels))
    return Network("classifier", tower, Readout(tuple(before), last.weight, last.bias), context=0, labels=labels)


def without_classifier(tower: Tower, norm: Norm) -> Network:
    """Describe a model whose output is its class token. It counts as a classifier that has no labels."""
    no_matrix = jax.tree.map(lambda _: None, tower.blocks[0].projection)
    return Network("classifier", tower, NoClassifier((norm,), no_matrix), context=0)


@family("vit")
def vit(build: NetworkBuilder) -> Network:
    config = build.config
    width, hidden = config.get("hidden_size", 768), config.get("intermediate_size", 3072)
    eps = config.get("layer_norm_eps", 1e-12)

    def block(i: int) -> Block:
        at = f"encoder.layer.{i}"
        up = build.linear(f"{at}.intermediate.dense", width, hidden)
        down = build.linear(f"{at}.output.dense", hidden, width)
        mlp = MLP(up, build.activation("hidden_act", "gelu"), down)
        after = PreNorm(build.layer_norm(f"{at}.layernorm_after", width, eps), mlp)
        return vision_block(build, i, width, build.layer_norm(f"{at}.layernorm_before", width, eps), after)

    embedding = patch_embedding(build, width, default_patch=16, interpolates=False)
    tower = Tower(embedding.for_tower(), tuple(map(block, range(config.get("num_hidden_layers", 12)))), causal=False)
    norm = build.layer_norm("layernorm", width, eps)
    if config.architecture("ViTModel", "ForImageClassification") == "ViTModel":
        return without_classifier(tower, norm)
    return with_classifier(build, tower, [norm], width)
