"""The language model of Gemma 4. `carried.py` explains its layer inputs, and how its layers share keys and values."""

from dataclasses import replace
from typing import cast

import jax

from ..._checkpoints.config import Setting
from ..._support.pytrees import node, static
from ..attention.positions import Rotary, rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..carried import Ending, InputReader, LayerInputs
from ..experts import Experts, n_chosen
from ..layers import MLP, RMSNorm, Sandwich
from ..network import Network
from .llama import Decoder

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@node
class UnscaledNorm:
    """An RMS norm with no weights."""

    eps: float = static()

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps)


@node
class ScaledSandwich(Sandwich):
    """An `Ending` follows this and scales the whole stream, which is therefore no sum of what the parts added."""

    keeps_sums = False


@node
class MLPAndExperts:
    """An MLP and a mixture of experts side by side, each between norms of its own."""

    before_mlp: RMSNorm
    mlp: MLP
    after_mlp: RMSNorm
    before_router: RMSNorm
    before_experts: RMSNorm
    experts: Experts
    after_experts: RMSNorm

    def __call__(self, x: jax.Array) -> jax.Array:
        routed_by = self.before_router(x) * x.shape[-1] ** -0.5
        of_experts = self.experts(self.before_experts(x), routed_by)
        return self.after_mlp(self.mlp(self.before_mlp(x))) + self.after_experts(of_experts)


class Gemma4Decoder(Decoder):
    """Describes Gemma 4's layers. A layer's *kind* says whether it has a window, and decides the size of its heads."""

    def __init__(self, build: NetworkBuilder) -> None:
        config = build.config
        config.assume(vocab_size=262144, num_attention_heads=8, num_key_value_heads=4, bos_token_id=2)
        super().__init__(build, context=131072, head_dim=256)
        config.require("use_bidirectional_attention", "vision")  # This leaves text causal.
        self.read_bias()
        self.activation, self.tied = ("hidden_activation", "gelu_pytorch_tanh"), True
        self.input_dim = config.get("hidden_size_per_layer_input", 256)
        self.keys_are_values = config.get("attention_k_eq_v", False)

        self.kinds = [_SLIDING if each else _FULL for each in self.sliding(lambda i: (i + 1) % 6 > 0)]
        self.kinds[-1] = _FULL  # `transformers` insists on this, whatever the config says.
        self.own_sizes = self._own_sizes()
        self.n_with_keys = self.n_layers - (config.get("num_kv_shared_layers", 0) or 0)
        if not 0 < self.n_with_keys <= self.n_layers or set(self.kinds[: self.n_with_keys]) != set(self.kinds):
            raise ValueError("the config setting num_kv_shared_layers leaves a layer with no keys and values to share")
        last_of_kind = {kind: i for i, kind in enumerate(self.kinds[: self.n_with_keys])}
        self.lenders = {i: last_of_kind[self.kinds[i]] for i in range(self.n_with_keys, self.n_layers)}
        """For each layer that has no keys and values of its own, the layer from which it borrows them."""

    def _own_sizes(self) -> dict[str, dict[str, Setting]]:
        """Return the sizes in which each kind of layer differs from the config's. Releases spell these in two ways."""
        of_full = {"head_dim": self.config.get("global_head_dim", 512)}
        n_keys = self.config.get("num_global_key_value_heads", None)
        if self.keys_are_values and n_keys is not None:
            of_full["num_key_value_heads"] = n_keys
        listed = self.config.get("per_layer_config", False)
        if listed is False:  # A null is not the same: it says that no layer differs.
            return {_SLIDING: {}, _FULL: of_full}

        by_layer = {int(i): sizes for i, sizes in (listed or {}).items()}
        by_kind: dict[str, dict[str, Setting]] = {}
        for i, kind in enumerate(self.kinds):
            sizes = by_layer.get(i, {})
            if by_kind.setdefault(kind, sizes) != sizes or set(sizes) - {"head_dim", "num_key_value_heads"}:
                raise ValueError(
                    f"the config setting per_layer_config is not implemented for {sizes} in layer {i}: it may give "
                    "only head_dim and num_key_value_heads, and the same to all layers of one kind"
                )
        return by_kind

    def layer(self, i: int) -> Block:
        """Describe layer `i`."""
        config, kind = self.config, self.kinds[i]
        source = self.lenders.get(i, i)  # This layer has the key and value weights that layer `i` uses.
        head_dim = self.own_sizes[kind].get("head_dim") or self.head_dim
        rope = config.get("rope_parameters", None) or _ROPE
        if "rope_theta" not in (rope.get(kind) or {}):
            raise ValueError(f"the config setting rope_parameters needs a rope_theta for {kind}")
        window = config.get("sliding_window", 512)
        own, of_keys = f"layers.{i}.self_attn", f"layers.{source}.self_attn"
        values = "k_proj" if self.keys_are_values and kind == _FULL else "v_proj"
        is_lender = i in self.lenders.values()
        block = self.build.block(
            self.build.layer(i, self.n_heads, head_dim),
            (f"{own}.q_proj", f"{of_keys}.k_proj", f"{of_keys}.{values}", f"{own}.o_proj"),
            self._after(i),
            width=self.width,
            n_heads=self.n_heads,
            n_keys=self.own_sizes[kind].get("num_key_value_heads", self.n_keys),
            biases=self.biases,
            whole_keys=is_lender or source != i,
            norm=self.norm(f"layers.{i}.input_layernorm"),
            query_norm=self.norm(f"{own}.q_norm", head_dim),
            key_norm=self.norm(f"{of_keys}.k_norm", head_dim),
            value_norm=UnscaledNorm(config.get("rms_norm_eps", 1e-6)),
            rotary=_rotation(head_dim, rope[kind], self.context),
            window=window if kind == _SLIDING else None,
            scale=1.0,
        )
        block = replace(block, ending=self._ending(i), lends=kind if is_lender else None)
        if source == i:
            return block
        # Published checkpoints also hold keys and values for the layers that borrow, which nothing reads.
        with_spares = jax.tree.map(lambda tensor: replace(tensor, spare=tensor.name.replace(of_keys, own)), block)
        return replace(with_spares, borrows=kind)

    def _after(self, i: int) -> ScaledSandwich:
        config, at = self.config, f"layers.{i}"
        hidden = config.get("intermediate_size")
        if config.get("use_double_wide_mlp", False) and i in self.lenders:
            hidden *= 2
        mlp = self.gated_mlp(f"{at}.mlp", hidden)
        after_attention, before_mlp, after_mlp = (
            self.norm(f"{at}.{name}_layernorm") for name in ("post_attention", "pre_feedforward", "post_feedforward")
        )
        if not config.get("enable_moe_block", False):
            return ScaledSandwich(after_attention, before_mlp, after_mlp, mlp)

        count = config.get("num_experts")
        experts = Experts(
            router=self.build.linear(f"{at}.router.proj", self.width, count, bias=False),
            stack=self.fused_experts(f"{at}.experts", count, config.get("moe_intermediate_size")),
            n_chosen=n_chosen(config, "top_k_experts", count),
            renormalised=True,
            scales=self.build.vector(f"{at}.router.per_expert_scale", count),
        )
        both = MLPAndExperts(
            before_mlp=before_mlp,
            mlp=mlp,
            after_mlp=self.norm(f"{at}.post_feedforward_layernorm_1"),
            before_router=replace(before_mlp, scale=self.build.vector(f"{at}.router.scale", self.width)),
            before_experts=self.norm(f"{at}.pre_feedforward_layernorm_2"),
            experts=experts,
            after_experts=self.norm(f"{at}.post_feedforward_layernorm_2"),
        )
        return ScaledSandwich(after_attention, None, after_mlp, cast(MLP, both))

    def _ending(self, i: int) -> Ending:
        at, reader = f"layers.{i}", None
        if self.input_dim:
            reader = InputReader(
                gate=self.build.linear(f"{at}.per_layer_input_gate", self.width, self.input_dim, bias=False),
                activation=self.build.activation(*self.activation),
                down=self.build.linear(f"{at}.per_layer_projection", self.input_dim, self.width, bias=False),
                norm=self.norm(f"{at}.post_per_layer_input_norm"),
            )
        return Ending(self.build.vector(f"{at}.layer_scalar", 1), reader)

    def layer_inputs(self) -> LayerInputs | None:
        n_rows = self.config.get("vocab_size_per_layer_input", 262144)
        if not self.input_dim:
            return None
        if n_rows < self.config.get("vocab_size"):
            raise ValueError("the config setting vocab_size_per_layer_input is not implemented below vocab_size")
        of_all = self.n_layers * self.input_dim
        return LayerInputs(
            table=self.build.matrix("embed_tokens_per_layer.weight", n_rows, of_all),
            projection=self.build.linear("per_layer_model_projection", self.width, of_all, bias=False),
            norm=self.norm("per_layer_projection_norm", self.input_dim),
        )


def _rotation(dim: int, parameters: dict[str, Setting], context: int) -> Rotary:
    """Make a rotation that may be *proportional*: only the fastest pairs turn, as fast as they would if all did."""
    if parameters.get("rope_type") != "proportional":
        return rotary(dim, parameters, context)
    of_all = {"factor": 1.0, **parameters, "rope_type": "linear"}
    n_turning = int(of_all.pop("partial_rotary_factor", 1.0) * dim // 2)
    frequencies = rotary(dim, of_all, context).frequencies
    return Rotary(frequencies[:n_turning] + (0.0,) * (len(frequencies) - n_turning))


@family("gemma4_text")
def gemma4_text(build: NetworkBuilder) -> Network:
    decoder = Gemma4Decoder(build)
    cap = build.config.get("final_logit_softcapping", None)
    network = decoder.network(decoder.layer, scale=decoder.width**0.5, cap=cap)
    return replace(network, tower=replace(network.tower, layer_inputs=decoder.layer_inputs()))


@family("gemma4")
def gemma4(build: NetworkBuilder) -> Network:
    """Describe the language model of a multimodal Gemma 4 checkpoint."""
    build.config.architecture("ForConditionalGeneration")
    build.config.open_text_part()
    return gemma4_text(build)
