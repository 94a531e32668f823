"""Llama, and the `Decoder` from which the families that resemble it start."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..._checkpoints.config import Setting
from ..._checkpoints.tensors import AxisSlice, Tensor
from ..attention.positions import Rotary, rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..experts import Experts, n_chosen
from ..layers import MLP, After, Embedding, Linear, Norm, PreNorm, Readout, RMSNorm
from ..network import Network, Tower


class Decoder:
    """Reads the settings of a model like Llama, and describes its parts.

    A family makes one, changes the attributes in which it differs from Llama, and then calls `network`. The arguments
    `context`, `head_dim` and `n_keys` are the family's defaults, for a config that leaves them out.
    """

    def __init__(
        self, build: NetworkBuilder, context: int, head_dim: int | None = None, n_keys: int | None = None
    ) -> None:
        build.config.architecture("ForCausalLM")
        self.build, self.config = build, build.config
        self.width = build.config.get("hidden_size")
        self.n_heads = build.config.get("num_attention_heads")
        self.n_layers = build.config.get("num_hidden_layers")
        self.n_keys = build.config.get("num_key_value_heads", n_keys)
        self.head_dim = build.config.get("head_dim", head_dim) or self.width // self.n_heads
        self.context = build.config.get("max_position_embeddings", context)
        self.biases = False, False
        """Whether the query, key and value projections have biases, and whether the output projection does."""
        self.mlp_bias = False
        self.tied = False
        """The default of `tie_word_embeddings`."""
        self.activation = "hidden_act", "silu"
        """The setting that names the MLP's activation, and its default."""
        self.norm_offset = 0.0
        """A number that is added to the stored scale of every norm."""

    def read_bias(self) -> None:
        """Let the setting `attention_bias` decide whether all four attention projections have biases."""
        bias = self.config.get("attention_bias", False)
        self.biases = bias, bias

    def sliding(self, default: Callable[[int], bool]) -> list[bool]:
        """Say for each layer whether it has a sliding window. `default(i)` decides if the config has no such list."""
        return self.layers_of_type("sliding_attention", default)

    def layers_of_type(self, wanted: str, default: Callable[[int], bool]) -> list[bool]:
        """Say for each layer whether `layer_types` lists it as `wanted`. The other layers must have full attention."""
        kinds = self.config.get("layer_types", None)
        if kinds is None:
            return [default(i) for i in range(self.n_layers)]
        if len(kinds) != self.n_layers or set(kinds) - {wanted, "full_attention"}:
            raise ValueError(f"the config setting layer_types={kinds} is not implemented for {self.n_layers} layers")
        return [kind == wanted for kind in kinds]

    def rotations(self, full_theta: Setting, local_theta: Setting) -> tuple[Rotary, Rotary]:
        """Return the rotary embeddings of the layers that see everything, and of those that have a window.

        The older setting `rope_scaling` applies only to the first.
        """
        by_kind = self.config.get("rope_parameters", None) or {}
        scaling = self.config.get("rope_scaling", None) or {}
        if set(by_kind) - {"full_attention", "sliding_attention"}:
            raise ValueError("the config setting rope_parameters must be given for each kind of layer")
        full = {"rope_theta": full_theta, **(by_kind.get("full_attention") or {}), **scaling}
        local = {"rope_theta": local_theta, **(by_kind.get("sliding_attention") or {})}
        return rotary(self.head_dim, full, self.context), rotary(self.head_dim, local, self.context)

    def norm(self, name: str, width: int | None = None) -> RMSNorm:
        scale = self.build.vector(f"{name}.weight", width or self.width)
        return RMSNorm(scale, self.config.get("rms_norm_eps", 1e-6), self.norm_offset)

    def head_norms(self, i: int) -> dict[str, RMSNorm]:
        """Describe the norms of each head's queries and keys in layer `i`, as keyword arguments for `block`."""
        at = f"layers.{i}.self_attn"
        return {
            "query_norm": self.norm(f"{at}.q_norm", self.head_dim),
            "key_norm": self.norm(f"{at}.k_norm", self.head_dim),
        }

    def mlp(self, i: int) -> MLP:
        return self.gated_mlp(f"layers.{i}.mlp", self.config.get("intermediate_size"))

    def gated_mlp(self, at: str, hidden: int) -> MLP:
        """Describe the MLP under the module `at`, which has `hidden` neurons."""
        up = self.build.linear(f"{at}.up_proj", self.width, hidden, self.mlp_bias)
        gate = self.build.linear(f"{at}.gate_proj", self.width, hidden, self.mlp_bias)
        down = self.build.linear(f"{at}.down_proj", hidden, self.width, self.mlp_bias)
        return MLP(up, self.build.activation(*self.activation), down, gate)

    def experts(self, at: str, names: tuple[str, str, str], count: int, hidden: int, renormalised: bool) -> Experts:
        """Describe a mixture of `count` experts under the module `at`.

        `names` are those of an expert's gate, up and down projections, and `hidden` is an expert's hidden width.
        """

        def stacked(name: str, n_in: int, n_out: int) -> Linear:
            return self.build.stacked([f"{at}.experts.{expert}.{name}" for expert in range(count)], n_in, n_out)

        chosen = n_chosen(self.config, "num_experts_per_tok", count)
        gate_name, up_name, down_name = names
        gate = stacked(gate_name, self.width, hidden)
        up = stacked(up_name, self.width, hidden)
        down = stacked(down_name, hidden, self.width)
        stack = MLP(up, self.build.activation(*self.activation), down, gate)
        router = self.build.linear(f"{at}.gate", self.width, count, bias=False)
        return Experts(router, stack, chosen, renormalised)

    def fused_experts(self, at: str, count: int, hidden: int) -> MLP:
        """Describe the `stack` of `count` experts that are stored together, as `gate_up_proj` and `down_proj`."""
        both = Tensor(f"{at}.gate_up_proj", (count, 2 * hidden, self.width), shard_axis=1)
        gate, up = (
            self.build.linear_of(replace(both, sliced=AxisSlice(1, start, start + hidden))) for start in (0, hidden)
        )
        down = self.build.linear_of(Tensor(f"{at}.down_proj", (count, self.width, hidden), shard_axis=2))
        return MLP(up, self.build.activation(*self.activation), down, gate)

    def pre_norm(self, i: int, mlp: Norm) -> PreNorm:
        return PreNorm(self.norm(f"layers.{i}.post_attention_layernorm"), mlp)

    def block(self, i: int, after: After | None = None, /, **attention: Any) -> Block:
        """Describe layer `i`. By default, Llama's norm and MLP come `after` the attention.

        The keyword arguments go to `NetworkBuilder.block`, and may replace the default `norm` and `rotary`.
        """
        names = ("qkv",) * 3 if attention.get("in_rows") else ("q", "k", "v")
        q, k, v, output = (f"layers.{i}.self_attn.{name}_proj" for name in (*names, "o"))
        return self.build.block(
            self.build.layer(i, self.n_heads, self.head_dim),
            (q, k, v, output),
            after or self.pre_norm(i, self.mlp(i)),
            width=self.width,
            n_heads=self.n_heads,
            n_keys=self.n_keys,
            biases=self.biases,
            norm=attention.pop("norm", self.norm(f"layers.{i}.input_layernorm")),
            rotary=attention.pop("rotary", None) or self.build.rotary(self.head_dim, self.context),
            **attention,
        )

    def network(self, block: Callable[[int], Block], scale: float = 1.0, cap: float | None = None) -> Network:
        """Describe the whole model, whose layer `i` is `block(i)`.

        `scale` multiplies the token embeddings, and `cap` is a soft cap on the logits.
        """
        tokens = self.build.matrix("embed_tokens.weight", self.config.get("vocab_size"), self.width)
        tower = Tower(Embedding(tokens, scale=scale), tuple(map(block, range(self.n_layers))), causal=True)
        final_norm = self.norm("norm")
        readout = Readout((final_norm,), self.build.maybe_tied("lm_head.weight", tokens, self.tied), cap=cap)
        return Network("causal", tower, readout, self.context, start_token=self.config.get("bos_token_id", None))


@family("llama")
def llama(build: NetworkBuilder) -> Network:
    decoder = Decoder(build, context=2048)
    decoder.read_bias()
    decoder.mlp_bias = build.config.get("mlp_bias", False)
    return decoder.network(decoder.block)
