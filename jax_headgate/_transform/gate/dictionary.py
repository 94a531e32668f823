"""Check a user's dictionary against the part that it is for, and take its weights out of its functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ..._parts import Features, Layer, Layout, Selection
from ..._parts.feature_rows import row_of_features
from ..._support.digest import digest, sample_digest, short_digest
from ..._support.pytrees import Array, node, static
from .. import versions
from .piece import Piece, shared_piece
from .rewrite import evaluate

_FLOAT32 = np.dtype(np.float32)


def find_hosts(dictionaries: Sequence[Features], layout: Layout) -> list[tuple[int, int]]:
    """Find the row and the unit's number of each dictionary's host, in a layout that has those parts."""
    found: list[tuple[int, int]] = []
    for features in dictionaries:
        try:
            cell = layout.index(features.part)
        except ValueError as error:
            raise ValueError(f"the model has no part for {features!r}: {error}") from None
        if cell in found:
            raise ValueError(
                f"`parts=` has two dictionaries for {layout.name(*cell)}, whose features would have the same names: "
                "make an experiment for each"
            )
        found.append(cell)
    return found


def feature_row(features: Features, host: Layer, number: int, dtype: np.dtype = _FLOAT32) -> Layer:
    """Check the shapes of a dictionary for the unit `number` of a row, and return the row of its features."""
    name, width = host.name_of(number), host.head_dim
    encoded = _result_shape(features.encode, f"encode for {name}", width, dtype)
    if len(encoded) != 1 or not encoded[0]:
        raise ValueError(
            f"encode for {name} must turn one token's vector, of shape ({width},), into activations of shape "
            f"(features,), but it returns {encoded}"
        )
    decoded = _result_shape(features.decode, f"decode for {name}", encoded[0], dtype)
    if decoded != (width,):
        raise ValueError(
            f"decode for {name} must turn activations of shape {encoded} back into a vector of shape ({width},), "
            f"but it returns {decoded}"
        )
    return row_of_features(host, name, encoded[0])


def with_feature_counts(selection: Selection, of_hosts: Layout) -> Selection:
    """Check a selection's dictionaries against the layout of `selection.with_hosts()`, and note their sizes."""
    counts = []
    for features, (row, number) in zip(selection.features, find_hosts(selection.features, of_hosts)):
        own = feature_row(features, of_hosts.layers[row], number)
        counts.append((own.of, len(own.heads)))
    return replace(selection, feature_counts=tuple(counts))


def _result_shape(fn: Callable[[jax.Array], jax.Array], what: str, size: int, dtype: np.dtype) -> tuple[int, ...]:
    """Return the shape of what `fn` makes of one vector, which must be an array of floats. `what` names `fn`."""
    try:
        # JAX remembers a function's trace, but what the user's function closes over may have changed since.
        result = jax.eval_shape(lambda vector: fn(vector), jax.ShapeDtypeStruct((size,), dtype))
    except (TypeError, ValueError, IndexError) as error:
        first_line = str(error).partition("\n")[0]
        raise ValueError(
            f"{what} must be a JAX function of one token's vector, of shape ({size},), but on that it raises "
            f"{type(error).__name__}: {first_line}"
        ) from error
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{what} must return one array, not a {type(result).__name__}. Sparse activations must be spread over an "
            "array with a number for every feature"
        )
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise ValueError(f"{what} must return floats, not {result.dtype}")
    return result.shape


@node
class Dictionary:
    """A user's dictionary as a pytree of its weights, which a pretrained model's programs take as an argument.

    Its two functions take their weights and then a vector. Dictionaries of one structure share compiled programs.
    """

    encoder: Piece = static()
    decoder: Piece = static()
    width: int = static()
    encoder_weights: tuple[jax.Array, ...]
    decoder_weights: tuple[jax.Array, ...]

    @classmethod
    def of(cls, features: Features, width: int, n_features: int) -> "Dictionary":
        """Trace a dictionary as it is now. A later change to what it closes over does not reach the result."""
        encoder, of_encoder = _without_weights(features.encode, width)
        decoder, of_decoder = _without_weights(features.decode, n_features)
        # Tied weights stay one array. Those of NumPy are copied, since the user may later change them in place.
        consts = {versions.identity(const): const for const in (*of_encoder, *of_decoder)}
        arrays = {key: const if isinstance(const, jax.Array) else jnp.array(const) for key, const in consts.items()}
        weights = (tuple(arrays[versions.identity(const)] for const in each) for each in (of_encoder, of_decoder))
        dictionary = cls(encoder, decoder, width, *weights)
        # This is no static field, since the caches of compiled programs would then keep the user's weights alive.
        vars(dictionary)["origin"] = features, width, n_features
        return dictionary

    def encode(self, vector: jax.Array) -> jax.Array:
        return self.encoder(*self.encoder_weights, vector)[0]

    def decode(self, activations: jax.Array) -> jax.Array:
        return self.decoder(*self.decoder_weights, activations)[0]

    def identity(self) -> bytes:
        """Return a digest that is the same in another process only if the dictionary computes the same numbers."""

        def both(dictionary: Dictionary, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            activations = dictionary.encode(vector)
            return activations, dictionary.decode(activations)

        program = jax.jit(both).lower(self, jax.ShapeDtypeStruct((self.width,), _FLOAT32)).as_text()
        return digest(program, *jax.tree.leaves(self))

    def __reduce__(self) -> tuple[Callable[..., "Dictionary"], tuple[Features, int, int]]:
        # A jaxpr cannot be pickled, so the user's functions are traced again.
        if "origin" not in vars(self):
            raise TypeError("an experiment with Features can be pickled only as it was made, not after tree.map or jit")
        return Dictionary.of, vars(self)["origin"]


def dictionaries_of(selection: Selection, of_hosts: Layout) -> dict[str, Dictionary]:
    """Trace the dictionaries of a selection that has its `feature_counts`, and return them by their hosts' names."""
    found = {}
    for features, (host, n_features) in zip(selection.features, selection.feature_counts, strict=True):
        row, _ = of_hosts.index(host)
        found[host] = Dictionary.of(features, of_hosts.layers[row].head_dim, n_features)
    return found


def decoder_digest(weights: Sequence[Array]) -> str:
    """Hash a decoder's weights. They say what each feature is, so stored runs can tell their dictionaries apart."""
    return short_digest(*sorted(set(map(sample_digest, weights))))


def decoder_digests(selection: Selection, layout: Layout) -> dict[str, str]:
    """Return the `decoder_digest` of each of a function's dictionaries, by its host's name."""
    found = {}
    for features in selection.features:
        row = layout.layers[layout.index(f"{features.part}:0")[0]]
        found[row.of] = decoder_digest(_without_weights(features.decode, len(row.heads))[1])
    return found


def _without_weights(fn: Callable[[jax.Array], jax.Array], size: int) -> tuple[Piece, Sequence[Array]]:
    """Turn a function of a vector into one that first takes the arrays that it closes over, and return those too."""
    vector = jax.ShapeDtypeStruct((size,), _FLOAT32)
    with jax.default_matmul_precision("highest"):
        closed = jax.make_jaxpr(lambda x: fn(x).astype(_FLOAT32))(vector)
        # A jitted function keeps the weights that it closes over to itself, until unrolling opens it.
        unrolled = jax.make_jaxpr(lambda x: evaluate(closed, [x], (), lambda place, value, moment: value, unroll=True))
        jaxpr, consts = versions.opened(unrolled(vector))
        return shared_piece([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars), consts
