"""DINOv2, with no head or as a classifier. It is a ViT that scales each branch, and reads images of any size."""

from dataclasses import replace

import jax

from ..._support.pytrees import node
from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Activation, Linear, PreNorm, across
from ..network import Network, Tower
from ..patches import WithMeanOfPatches
from .vit import patch_embedding, vision_block, with_classifier, without_classifier


@node
class LayerScaled(PreNorm):
    """What attention and the MLP add to the stream is first multiplied by a vector."""

    attention_scale: jax.Array
    mlp_scale: jax.Array

    scales_branches = True

    def streams(self, x: jax.Array, attended: jax.Array) -> tuple[jax.Array, jax.Array]:
        joined = x + attended * across(self.attention_scale, attended)
        return joined, joined

    def out_of_mlp(self, output: jax.Array) -> jax.Array:
        return output * across(self.mlp_scale, output)


def _mlp(build: NetworkBuilder, at: str, width: int) -> MLP:
    hidden = int(width * build.config.get("mlp_ratio", 4))
    if not build.config.get("use_swiglu_ffn", False):
        up, down = build.linear(f"{at}.fc1", width, hidden), build.linear(f"{at}.fc2", hidden, width)
        return MLP(up, build.activation("hidden_act", "gelu"), down)

    # With three matrices, it keeps two thirds of the hidden units, rounded up to a multiple of 8.
    hidden = -(-int(hidden * 2 / 3) // 8) * 8

    def with_bias(half: Linear) -> Linear:
        [weight] = jax.tree.leaves(half.weight)
        both = build.vector(f"{at}.weights_in.bias", 2 * hidden)
        return replace(half, bias=jax.tree.map(lambda bias: replace(bias, rows=weight.rows), both))

    gate, up = map(with_bias, build.halves(f"{at}.weights_in", width, hidden))
    return MLP(up, Activation("silu"), build.linear(f"{at}.weights_out", hidden, width), gate)


@family("dinov2")
def dinov2(build: NetworkBuilder) -> Network:
    config = build.config
    width, eps = config.get("hidden_size", 768), config.get("layer_norm_eps", 1e-6)
    # Training starts the scales at `layerscale_value`, and `apply_layernorm` is for models with this as their backbone.
    config.assume(layerscale_value=1.0, apply_layernorm=True)

    def block(i: int) -> Block:
        at = f"encoder.layer.{i}"
        after = LayerScaled(
            build.layer_norm(f"{at}.norm2", width, eps),
            _mlp(build, f"{at}.mlp", width),
            build.vector(f"{at}.layer_scale1.lambda1", width),
            build.vector(f"{at}.layer_scale2.lambda1", width),
        )
        return vision_block(build, i, width, build.layer_norm(f"{at}.norm1", width, eps), after)

    embedding = patch_embedding(build, width, default_patch=14, interpolates=True)
    rows, columns = embedding.grid(embedding.trained_size)
    if rows != columns:
        raise ValueError("a DINOv2 model whose image_size is not square is not implemented")
    if config.get("use_mask_token", True):
        mask_token = build.shaped(build.vector("embeddings.mask_token", width), 1, width)
        embedding = replace(embedding, mask_token=mask_token)
    tower = Tower(embedding.for_tower(), tuple(map(block, range(config.get("num_hidden_layers", 12)))), causal=False)
    norm = build.layer_norm("layernorm", width, eps)
    if config.architecture("Dinov2Model", "ForImageClassification") == "Dinov2Model":
        return without_classifier(tower, norm)
    return with_classifier(build, replace(tower, norm=WithMeanOfPatches(norm)), [], 2 * width)
