"""Two language models as users write them, with no thought of this library, and with published weights.

Each function returns `logits(weights, tokens)`, which computes the logits of every token, and those weights.
"""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from safetensors.flax import load_file

from jax_headgate._checkpoints.hub import Repository


def _published(name):
    folder = Repository(name, None, ["config.json", "model.safetensors"]).folder
    tensors = load_file(folder / "model.safetensors")
    tensors = {key.removeprefix("transformer.").removeprefix("model."): value for key, value in tensors.items()}
    return json.loads((folder / "config.json").read_bytes()), jax.tree.map(jnp.float32, tensors)


class Gpt2Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x, mask):
        width = x.shape[-1]
        x = x + nn.MultiHeadDotProductAttention(self.heads, name="attn")(nn.LayerNorm(1e-5, name="ln_1")(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm(1e-5, name="ln_2")(x)))
        return x + nn.Dense(width, name="down")(hidden)


class Gpt2(nn.Module):
    layers: int
    heads: int
    width: int

    @nn.compact
    def __call__(self, tokens):
        embedding = nn.Embed(50257, self.width, name="wte")
        x = embedding(tokens) + nn.Embed(1024, self.width, name="wpe")(jnp.arange(tokens.shape[1])[None])
        mask = nn.make_causal_mask(tokens)
        for layer in range(self.layers):
            x = Gpt2Block(self.heads, name=f"h{layer}")(x, mask)
        return embedding.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


def flax_gpt2(name):
    """GPT-2 in Flax linen, with a Python loop over its layers."""
    config, tensors = _published(name)
    heads, width = config["n_head"], config["n_embd"]

    def norm(prefix):
        return {"scale": tensors[f"{prefix}.weight"], "bias": tensors[f"{prefix}.bias"]}

    def dense(prefix):
        return {"kernel": tensors[f"{prefix}.weight"], "bias": tensors[f"{prefix}.bias"]}

    params = {table: {"embedding": tensors[f"{table}.weight"]} for table in ("wte", "wpe")} | {"ln_f": norm("ln_f")}
    for layer in range(config["n_layer"]):
        fused, out = dense(f"h.{layer}.attn.c_attn"), dense(f"h.{layer}.attn.c_proj")
        kernels, biases = fused["kernel"].reshape(width, 3, heads, -1), fused["bias"].reshape(3, heads, -1)
        attention = {
            part: {"kernel": kernels[:, i], "bias": biases[i]} for i, part in enumerate(("query", "key", "value"))
        }
        attention["out"] = {"kernel": out["kernel"].reshape(heads, -1, width), "bias": out["bias"]}
        params[f"h{layer}"] = {
            "ln_1": norm(f"h.{layer}.ln_1"),
            "attn": attention,
            "ln_2": norm(f"h.{layer}.ln_2"),
            "up": dense(f"h.{layer}.mlp.c_fc"),
            "down": dense(f"h.{layer}.mlp.c_proj"),
        }
    return Gpt2(config["n_layer"], heads, width).apply, {"params": params}


def _rotated(x, theta):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None] * theta ** (-jnp.arange(half) / half)[None]
    cos, sin = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class LlamaBlock(nnx.Module):
    def __init__(self, config, rngs):
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.dim, self.theta = width // config["num_attention_heads"], float(config["rope_theta"])
        shared = self.dim * config["num_key_value_heads"]

        def linear(n_in, n_out):
            return nnx.Linear(n_in, n_out, use_bias=False, rngs=rngs)

        self.input_layernorm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, shared), linear(width, shared)
        self.gate_proj, self.up_proj, self.down_proj = (
            linear(width, hidden),
            linear(width, hidden),
            linear(hidden, width),
        )

    def __call__(self, x):
        normed = self.input_layernorm(x)
        q, k, v = (proj(normed).reshape(*x.shape[:2], -1, self.dim) for proj in (self.q_proj, self.k_proj, self.v_proj))
        heads = jax.nn.dot_product_attention(_rotated(q, self.theta), _rotated(k, self.theta), v, is_causal=True)
        x = x + self.o_proj(heads.reshape(x.shape))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        self.embed_tokens = nnx.Embed(config["vocab_size"], config["hidden_size"], rngs=rngs)
        keys = jax.random.split(rngs.params(), config["num_hidden_layers"])
        self.layers = nnx.vmap(lambda key: LlamaBlock(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, tokens):
        through_layers = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed_tokens.attend(self.norm(through_layers(self.embed_tokens(tokens), self.layers)))


def nnx_llama(name):
    """A Llama in Flax NNX, with a scan over its layers, and with its embedding as its output layer."""
    config, tensors = _published(name)
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))

    def stacked(path):
        return jnp.stack([tensors[f"layers.{layer}.{path}.weight"].T for layer in range(config["num_hidden_layers"])])

    layers = {norm: {"scale": stacked(norm)} for norm in ("input_layernorm", "post_attention_layernorm")}
    layers |= {f"{part}_proj": {"kernel": stacked(f"self_attn.{part}_proj")} for part in "qkvo"}
    layers |= {f"{part}_proj": {"kernel": stacked(f"mlp.{part}_proj")} for part in ("gate", "up", "down")}
    embedding, norm = {"embedding": tensors["embed_tokens.weight"]}, {"scale": tensors["norm.weight"]}
    nnx.replace_by_pure_dict(state, {"embed_tokens": embedding, "layers": layers, "norm": norm})
    return (lambda state, tokens: nnx.merge(graph, state)(tokens)), state
