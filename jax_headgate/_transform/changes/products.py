"""Compute a stage's products with weights from those of the baseline.

An ablation changes the input `x` of a later product only a little. If `x0` is that input in the baseline, then

    x @ w = x0 @ w + (x - x0) @ w

The baseline computes `x0 @ w` accurately, and keeps it. A rerun multiplies only `x - x0`, in bfloat16. Rounding then
costs a share of the change, whereas rounding `x` would cost a share of the whole activation:

    x0 = 100.0, x = 100.1        x in bfloat16 is 100.0, so the change is lost
                                 x - x0 in bfloat16 is 0.1001

The identity holds for any `x0`. So a product that is not found here, or that has no partner in the baseline, loses
speed but no accuracy: it is computed as the baseline's are. Such are attention's own products, where both sides may
change, those with few outputs, and any inside a loop, a branch or a user's custom derivative.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from ..._chains.terms import WEIGHT_PRODUCT
from ..._support.pytrees import PyTree, node, static
from .. import versions
from ..find.axes import LAYOUTS
from ..find.fingerprint import array_key, parameters
from ..gate import batching

StageFunction = Callable[..., tuple[PyTree, ...]]

# These containers only call their body, so the products in it can be treated as the stage's own.
OPENED = versions.CALLS | {versions.REMAT}
# The result of each of these holds numbers of its first operand, and no others.
_SELECTIONS = LAYOUTS | {"dynamic_slice", "slice"}
# An MLP's last product has about four inputs for each output. A product that picks among logits has thousands.
_FEWEST_OUTPUTS, _MOST_INPUTS_PER_OUTPUT = 8, 32


class _Slots(NamedTuple):
    """Where the baseline's arrays for one product are, in `KeptProducts.arrays`."""

    input: int
    result: int
    rounded_weight: int | None


@node
class KeptProducts:
    """What the baseline keeps of one stage's products. Products that read the same input share its array."""

    arrays: tuple[jax.Array, ...]
    slots: tuple[tuple[Hashable, _Slots], ...] = static()
    """Each product's `signature`, with the places of its arrays."""


@dataclass(frozen=True)
class Keeping:
    """A stage's function in the baseline. It gives one more result, which is a `KeptProducts`."""

    fn: StageFunction
    changing: tuple[bool, ...]
    """For each argument, whether a gate can change it."""
    rounds_weights: bool
    """Whether to keep each weight in bfloat16 too, so that no rerun has to round it."""

    def __call__(self, *args: PyTree) -> tuple[PyTree, ...]:
        arrays: list[jax.Array] = []
        slots: list[tuple[Hashable, _Slots]] = []

        def keep(array: jax.Array) -> int:
            if not any(array is kept for kept in arrays):
                arrays.append(array)
            return next(index for index, kept in enumerate(arrays) if array is kept)

        def multiply(product: _Product) -> jax.Array:
            result, rounded = product.accurate(), None
            if self.rounds_weights and product.must_round_weight:
                rounded = keep(product.weight.array.astype(jnp.bfloat16))
            slots.append((product.signature, _Slots(keep(product.input), keep(result), rounded)))
            return result

        results = _Interpreter(multiply).call(self.fn, args, self.changing)
        return (*results, KeptProducts(tuple(arrays), tuple(slots)))

    @property
    def __name__(self) -> str:
        return _name_of(self.fn)


@dataclass(frozen=True)
class FromKept:
    """A stage's function in a rerun. It takes one more argument, which is what `Keeping` gave in the baseline."""

    fn: StageFunction
    changing: tuple[bool, ...]
    n_shrinking: float = 0
    """How many products, counted from the first, have an input that gates may shrink to almost nothing."""

    def __call__(self, *args_and_kept: PyTree) -> tuple[PyTree, ...]:
        *args, kept = args_and_kept
        if not kept.slots:
            return self.fn(*args)
        slots_of, numbers = dict(kept.slots), itertools.count()

        def multiply(product: _Product) -> jax.Array:
            slots = slots_of.get(product.signature)
            if slots is None:
                return product.accurate()
            x0, y0 = kept.arrays[slots.input], kept.arrays[slots.result]
            if next(numbers) < self.n_shrinking:
                x0, y0 = product.nearer_start(x0, y0)
            weight = product.weight.array if slots.rounded_weight is None else kept.arrays[slots.rounded_weight]
            # Both signs are turned round. XLA would fold a sum into cuBLAS's call, and for that would first write out
            # the kept result once for each configuration.
            return y0 - product.in_bfloat16(x0 - product.input, weight)

        return _Interpreter(multiply).call(self.fn, args, self.changing)

    @property
    def __name__(self) -> str:
        return f"changes_{_name_of(self.fn)}"


def _name_of(fn: StageFunction) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def is_plain_product(eqn: JaxprEqn) -> bool:
    """Say whether an equation is a float32 `dot_general` that could be a product with a weight.

    A product with batch axes is not. It may be attention's, where keys that no gate changes would pass for weights.
    Scores can be small differences of large numbers, so keys must never be rounded.
    """
    if eqn.primitive.name != "dot_general" or any(eqn.params["dimension_numbers"][1]):
        return False
    return all(versions.type_of(atom).dtype == jnp.float32 for atom in (*eqn.invars, *eqn.outvars))


def _is_narrow(eqn: JaxprEqn, weight_side: int) -> bool:
    """Say whether a plain product has few outputs. It then costs little, and may be part of the metric.

    A metric may take the difference of two logits with a product. Both can change by far more than their difference
    does, so rounding their changes would drown the effect.
    """
    shape = versions.type_of(eqn.invars[weight_side]).shape
    n_inputs = math.prod(shape[axis] for axis in eqn.params["dimension_numbers"][0][weight_side])
    n_outputs = math.prod(shape) // max(1, n_inputs)
    return n_outputs < max(_FEWEST_OUTPUTS, n_inputs / _MOST_INPUTS_PER_OUTPUT)


def _is_product_in_terms(eqn: JaxprEqn) -> bool:
    """Say whether an equation is a loaded model's product on tensor cores. Its operands are an input and a weight."""
    return eqn.primitive.name in versions.CALLS and eqn.params.get("name") == WEIGHT_PRODUCT


class _Value(NamedTuple):
    array: Any
    origin: Hashable | None
    """How the array was computed from arguments that no gate can change. It is `None` if a gate can change it."""
    was_bfloat16: bool = False
    """Whether the array only holds numbers that were given in bfloat16."""


@dataclass(frozen=True)
class _Product:
    """An equation that multiplies an input, which a gate can change, by a weight, which none can."""

    eqn: JaxprEqn
    input: jax.Array
    weight: _Value
    input_is_left: bool
    signature: Hashable
    """A key that is equal for two runs of a stage only if they multiply inputs of one shape by one weight alike."""

    @property
    def must_round_weight(self) -> bool:
        return is_plain_product(self.eqn) and not self.weight.was_bfloat16

    def accurate(self) -> jax.Array:
        """Compute the product as the function wrote it."""
        return self._bind(self.eqn, self.input, self.weight.array)

    def nearer_start(self, x0: jax.Array, y0: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Replace the baseline's input and result by zeros, for each token whose input is nearer to zero than to `x0`.

        There the change is larger than the input itself, and its rounding error could be larger than the result. A
        norm after the product would then scale that error up to the size of a whole activation.
        """
        summed = (self.input.ndim - 1,)
        if not _is_product_in_terms(self.eqn):
            summed = tuple(self.eqn.params["dimension_numbers"][0][0 if self.input_is_left else 1])
        is_nearer_zero = jnp.square(self.input).sum(summed) < jnp.square(self.input - x0).sum(summed)
        # The result has the input's other axes first if the input is the left operand, and otherwise last.
        first = 0 if self.input_is_left else y0.ndim - is_nearer_zero.ndim
        in_result = jax.lax.broadcast_in_dim(is_nearer_zero, y0.shape, range(first, first + is_nearer_zero.ndim))
        return jnp.where(jnp.expand_dims(is_nearer_zero, summed), 0, x0), jnp.where(in_result, 0, y0)

    def in_bfloat16(self, change: jax.Array, weight: jax.Array) -> jax.Array:
        """Multiply a change of the input by the weight, with both rounded to bfloat16. The result is float32."""
        if _is_product_in_terms(self.eqn):
            # The derivative of such a product is one product in bfloat16. XLA drops the unused accurate one.
            return jax.jvp(lambda x: self._bind(self.eqn, x, weight), [self.input], [change])[1]
        params = self.eqn.params | {"precision": None, "preferred_element_type": jnp.dtype(jnp.float32)}
        return self._bind(self.eqn.replace(params=params), change.astype(jnp.bfloat16), weight.astype(jnp.bfloat16))

    def _bind(self, eqn: JaxprEqn, x: jax.Array, weight: jax.Array) -> jax.Array:
        return versions.bind(eqn, [x, weight] if self.input_is_left else [weight, x])[0]


class _Interpreter:
    """An interpreter for a stage's function, which leaves each product with a weight to `multiply`."""

    def __init__(self, multiply: Callable[[_Product], jax.Array]) -> None:
        self._multiply = multiply
        self._seen: Counter[Hashable] = Counter()

    def call(self, fn: StageFunction, args: Sequence[PyTree], changing: Sequence[bool]) -> tuple[PyTree, ...]:
        closed, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        inputs = []
        for number, (arg, can_change) in enumerate(zip(args, changing, strict=True)):
            for index, leaf in enumerate(jax.tree.leaves(arg)):
                origin = None if can_change else ("argument", number, index)
                inputs.append(_Value(leaf, origin, jax.typeof(leaf).dtype == jnp.bfloat16))
        results = [value.array for value in self._run(closed, inputs)]
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _run(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = versions.opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update({var: _Value(const, array_key(const)) for var, const in zip(jaxpr.constvars, consts)})

        def read(atom: Any) -> _Value:
            return _Value(atom.val, array_key(atom.val)) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, operands: Sequence[_Value]) -> list[_Value]:
        origins = tuple(operand.origin for operand in operands)
        if product := self._as_product(eqn, operands):
            return [_Value(self._multiply(product), None)]
        if eqn.primitive.name in OPENED and None in origins:
            return self._run(next(versions.bodies(eqn)), operands)

        results = batching.bind(eqn, [operand.array for operand in operands])
        if None in origins:
            return [_Value(result, None) for result in results]
        step = eqn.primitive, parameters(eqn), origins
        was_bfloat16 = eqn.primitive.name in _SELECTIONS and operands[0].was_bfloat16
        return [_Value(result, (step, index), was_bfloat16) for index, result in enumerate(results)]

    def _as_product(self, eqn: JaxprEqn, operands: Sequence[_Value]) -> _Product | None:
        """Return the equation as a product of a changing input and a weight, or `None` if it is not one."""
        can_change = [operand.origin is None for operand in operands]
        is_plain = is_plain_product(eqn) and sum(can_change) == 1 and not _is_narrow(eqn, can_change.index(False))
        if not is_plain and not (_is_product_in_terms(eqn) and can_change == [True, False]):
            return None
        input_is_left = can_change[0]
        x, weight = operands if input_is_left else operands[::-1]
        kind = parameters(eqn), input_is_left, jnp.shape(x.array), weight.origin
        # A stage may use one weight several times, as a looped model does.
        self._seen[kind] += 1
        return _Product(eqn, x.array, weight, input_is_left, signature=(kind, self._seen[kind]))
