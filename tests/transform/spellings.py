"""Random ways to write one small model, and the same model as a plain NumPy loop.

Arrays are `(batch, time, head, dim)` between the steps. `draw(seed)` picks one entry of each table.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, LAYERS, DECAY, GRID = 5, 2, 0.8, 2**14


def product(spec, a, b, rng):
    """`einsum`, with the axes of its operands and its result stored in random orders."""
    inputs, result = spec.split("->")
    names = [*inputs.split(","), result]
    orders = ["".join(rng.permutation(list(name))) for name in names]
    a, b = (jnp.einsum(f"{name}->{order}", x) for name, order, x in zip(names, orders, (a, b)))
    return jnp.einsum(f"{orders[2]}->{result}", jnp.einsum("{},{}->{}".format(*orders), a, b))


def blocks(x, size=2):
    """`(block, batch, time in the block, ...)`."""
    return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), 1, 0)


def unblocked(x):
    return jnp.moveaxis(x, 0, 1).reshape(x.shape[1], -1, *x.shape[3:])


def whole(q, k, v, rng):
    return product("bqhk,bkhd->bqhd", jax.nn.softmax(product("bqhd,bkhd->bqhk", q, k, rng)), v, rng)


def heads_in_the_batch(q, k, v, rng):
    flat = [x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (q, k, v)]
    heads = product("nqk,nkd->nqd", jax.nn.softmax(product("nqd,nkd->nqk", *flat[:2], rng)), flat[2], rng)
    return heads.reshape(q.shape[0], -1, *heads.shape[1:]).swapaxes(1, 2)


def update(q, rng, state, k, v):
    """One step of the online softmax."""
    total, norm, top = state
    scores = product("bqhd,bkhd->bqhk", q, k, rng)
    new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
    weights, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
    total = total * shrink + product("bqhk,bkhd->bqhd", weights, v, rng)
    return total, norm * shrink + weights.sum(-1, keepdims=True), new_top


def empty(q):
    return jnp.zeros(q.shape), jnp.zeros((*q.shape[:3], 1)), jnp.full((*q.shape[:3], 1), -1e9, jnp.float32)


def online_in_python(q, k, v, rng):
    state = empty(q)
    for part in (slice(0, 1), slice(1, None)):
        state = update(q, rng, state, k[:, part], v[:, part])
    return state[0] / state[1]


def online_in_a_scan(q, k, v, rng):
    state, _ = lax.scan(lambda state, kv: (update(q, rng, state, *kv), None), empty(q), (blocks(k), blocks(v)))
    return state[0] / state[1]


def online_in_a_while(q, k, v, rng):
    def step(i, state):
        return update(q, rng, state, *(lax.dynamic_slice_in_dim(x, i, 1, 1) for x in (k, v)))

    state = lax.fori_loop(1, jnp.sum(k[0, :, 0, 0] < 1e9), step, step(0, empty(q)))
    return state[0] / state[1]


def blocks_of_keys_on_an_axis(q, k, v, rng):
    weights = jnp.exp(product("bqhd,nbkhd->nbqhk", q, blocks(k), rng))
    return product("nbqhk,nbkhd->nbqhd", weights, blocks(v), rng).sum(0) / weights.sum((0, -1))[..., None]


SOFTMAX = [whole, heads_in_the_batch, online_in_python, online_in_a_scan, online_in_a_while, blocks_of_keys_on_an_axis]


def linear_step(rng, by_sums, delta, state, qkv):
    def read(x):
        return (state * x[..., None]).sum(-2) if by_sums else product("bhde,bhd->bhe", state, x, rng)

    q, k, v = qkv
    state = DECAY * state
    v = v - read(k) if delta else v
    state += k[..., None] * v[..., None, :] if by_sums else product("bhd,bhe->bhde", k, v, rng)
    return state, read(q)


def no_state(q):
    return jnp.zeros((len(q), q.shape[2], q.shape[3], q.shape[3]))


def recurrent(q, k, v, rng, delta=False):
    step = partial(linear_step, rng, rng.random() < 0.5, delta)
    return lax.scan(step, no_state(q), [x.swapaxes(0, 1) for x in (q, k, v)])[1].swapaxes(0, 1)


def delta_rule(q, k, v, rng):
    return recurrent(q, k, v, rng, delta=True)


def recurrent_in_python(q, k, v, rng):
    state, heads = no_state(q), []
    for t in range(q.shape[1]):
        state, now = linear_step(rng, True, False, state, (q[:, t], k[:, t], v[:, t]))
        heads.append(now)
    return jnp.stack(heads, 1)


def cumulative(q, k, v, rng):
    decay = DECAY ** np.arange(q.shape[1], dtype=np.float32).reshape(1, -1, 1, 1)
    states = jnp.cumsum(product("bthd,bthe->bthde", k / decay, v, rng), 1)
    return product("bthd,bthde->bthe", q * decay, states, rng)


def chunked(q, k, v, rng):
    def step(state, qkv):
        q, k, v = qkv
        weights = product("bqhd,bkhd->bhqk", q, k, rng) * np.tri(2, dtype=np.float32)[None, None]
        heads = product("bqhd,bhde->bqhe", q, state, rng) + product("bhqk,bkhe->bqhe", weights, v, rng)
        return state + product("bkhd,bkhe->bhde", k, v, rng), heads

    decay = DECAY ** np.arange(q.shape[1], dtype=np.float32).reshape(1, -1, 1, 1)
    return unblocked(lax.scan(step, no_state(q), (blocks(q * decay), blocks(k / decay), blocks(v)))[1])


LINEAR = [recurrent, delta_rule, recurrent_in_python, cumulative, chunked]


def at_once(attend, q, k, v):
    return attend(q, k, v)


def joined(attend, q, k, v):
    return jnp.concatenate([attend(q[:, :1], k, v), attend(q[:, 1:], k, v)], 1)


def mapped(attend, q, k, v):
    return unblocked(lax.map(lambda q: attend(q, k, v), blocks(q)))


def mapped_with_a_remainder(attend, q, k, v):
    return lax.map(lambda q: attend(q[:, None], k, v)[:, 0], q.swapaxes(0, 1), batch_size=3).swapaxes(0, 1)


def into_a_buffer(attend, q, k, v):
    def step(i, heads):
        block = attend(lax.dynamic_slice_in_dim(q, 2 * i, 2, 1), k, v)
        return lax.dynamic_update_slice_in_dim(heads, block, 2 * i, 1)

    return lax.fori_loop(0, q.shape[1] // 2, step, jnp.zeros(q.shape))


def scattered(attend, q, k, v):
    return jnp.zeros(q.shape).at[:, :2].set(attend(q[:, :2], k, v)).at[:, 2:].add(attend(q[:, 2:], k, v))


def padded_after(attend, q, k, v):
    return attend(jnp.pad(q, [(0, 0), (0, 2), (0, 0), (0, 0)]), k, v)[:, :-2]


def padded_before(attend, q, k, v):
    return attend(jnp.pad(q, [(0, 0), (2, 0), (0, 0), (0, 0)]), k, v)[:, 2:]


def shuffled(attend, q, k, v):
    order = np.roll(np.arange(q.shape[1]), 1)
    return attend(q[:, order], k, v)[:, np.argsort(order)]


def by_example(attend, q, k, v):
    return lax.map(lambda qkv: attend(*(x[None] for x in qkv))[0], (q, k, v))


TOKEN_BLOCKINGS = [at_once, joined, mapped, mapped_with_a_remainder, into_a_buffer, scattered]
TOKEN_BLOCKINGS += [padded_after, padded_before, shuffled, by_example]


def heads_joined(attend, *qkv):
    return jnp.concatenate([attend(*(x[:, :, h : h + 1] for x in qkv)) for h in range(qkv[0].shape[2])], 2)


def heads_mapped(attend, *qkv):
    heads = lax.map(lambda one: attend(*(x[:, :, None] for x in one))[:, :, 0], [jnp.moveaxis(x, 2, 0) for x in qkv])
    return jnp.moveaxis(heads, 0, 2)


def heads_reversed(attend, *qkv):
    return attend(*(x[:, :, ::-1] for x in qkv))[:, :, ::-1]


def width_rolled(attend, q, k, v):
    return jnp.roll(attend(q, k, jnp.roll(v, 1, 3)), -1, 3)


HEAD_BLOCKINGS = [heads_joined, heads_mapped, heads_reversed, width_rolled]


def split(w, x):
    return [jnp.einsum("btm,mhd->bthd", x, w[name]) for name in "qkv"]


def split_fused(w, x):
    fused = x @ jnp.concatenate([w[name].reshape(WIDTH, -1) for name in "qkv"], 1)
    return [part.reshape(*x.shape[:2], *w["q"].shape[1:]) for part in jnp.split(fused, 3, -1)]


def split_flat(w, x):
    return [
        (x.reshape(-1, WIDTH) @ w[name].reshape(WIDTH, -1)).reshape(*x.shape[:2], *w["q"].shape[1:]) for name in "qkv"
    ]


def project(w, heads, rng):
    return product("bthd,hdm->btm", heads, w["o"], rng)


def project_merged(w, heads, rng):
    return heads.reshape(*heads.shape[:2], -1) @ w["o"].reshape(-1, WIDTH)


def project_flat(w, heads, rng):
    return (heads.reshape(-1, w["o"].size // WIDTH) @ w["o"].reshape(-1, WIDTH)).reshape(*heads.shape[:2], WIDTH)


def project_in_two(w, heads, rng):
    return jnp.concatenate([project(w, part, rng) for part in jnp.split(heads, [1], 1)], 1)


def project_each_head(w, heads, rng):
    return sum(heads[:, :, h] @ w["o"][h] for h in range(len(w["o"])))


PROJECTIONS = [project, project, project_merged, project_merged, project_flat, project_in_two, project_each_head]


def in_python(block, weights, x):
    for i in range(LAYERS):
        x = block(jax.tree.map(lambda w, i=i: w[i], weights), x)
    return x


def in_a_scan(block, weights, x):
    return lax.scan(lambda x, w: (block(w, x), None), x, weights)[0]


def in_a_fori_loop(block, weights, x):
    return lax.fori_loop(0, LAYERS, lambda i, x: block(jax.tree.map(lambda w: jnp.asarray(w)[i], weights), x), x)


STACKS = [in_python, in_a_scan, in_a_fori_loop]


@dataclass(frozen=True)
class Spelling:
    seed: int
    sizes: tuple
    """Batch, time, heads and dim."""
    split: object
    core: object
    blocking: object
    projection: object
    stack: object
    windows: bool
    rounded: bool
    decoding_stack: object
    """If given, the model runs twice more, in a loop."""

    def __repr__(self):
        return " ".join(getattr(value, "__name__", f"{name}={value}") for name, value in vars(self).items())

    @property
    def may_be_refused(self):
        # Where nothing shows an axis to count tokens, cutting along it could be taking heads apart.
        is_cut = self.blocking is not at_once or self.projection is project_in_two
        unexplained = self.sizes[3] == 1 or self.core is recurrent_in_python
        unexplained |= self.blocking is mapped_with_a_remainder and self.projection is project_in_two
        if self.core is blocks_of_keys_on_an_axis and unexplained:
            return True
        return self.blocking in HEAD_BLOCKINGS or self.projection is project_each_head or (is_cut and unexplained)

    def arguments(self):
        rng, (batch, time, heads, dim) = np.random.default_rng(self.seed), self.sizes
        shapes = dict.fromkeys("qkv", (WIDTH, heads, dim)) | {"o": (heads, dim, WIDTH)}
        weights = {name: rng.normal(0, 0.3, (LAYERS, *shape)).astype(np.float32) for name, shape in shapes.items()}
        return weights, rng.normal(size=(batch, time, WIDTH)).astype(np.float32)

    def block(self, w, x):
        rng = np.random.default_rng(self.seed)
        tokens = x.reshape(-1, x.shape[1] // 2, WIDTH) if self.windows else x
        heads = self.blocking(partial(self.core, rng=rng), *self.split(w, tokens))
        heads = jnp.round(heads * GRID) / GRID if self.rounded else heads
        return jnp.tanh(x + self.projection(w, heads, rng).reshape(x.shape))

    def __call__(self, weights, x):
        x = self.stack(self.block, weights, x)
        if self.decoding_stack is None:
            return x
        return lax.scan(lambda x, _: (self.decoding_stack(self.block, weights, x), None), x, length=2)[0]

    def plainly(self, weights, x, change):
        """In float64, with `change(layer, heads)` applied just before each projection."""
        x = x.astype(np.float64)
        for layer in list(range(LAYERS)) * (1 if self.decoding_stack is None else 3):
            q, k, v = (np.einsum("btm,mhd->bthd", x, weights[name][layer]) for name in "qkv")
            heads, window = np.zeros_like(q), x.shape[1] // (2 if self.windows else 1)
            for b, t, h in np.ndindex(q.shape[:3]):
                first = t - t % window
                keys, values = k[b, first : first + window, h], v[b, first : first + window, h]
                heads[b, t, h] = self.one_query(q[b, t, h], keys, values, t - first)
            x = np.tanh(x + np.einsum("bthd,hdm->btm", change(layer, heads), weights["o"][layer]))
        return x

    def one_query(self, query, keys, values, position):
        if self.core in SOFTMAX:
            weights = np.exp(keys @ query)
            return weights @ values / weights.sum()
        state = np.zeros((len(query), len(query)))
        for key, value in zip(keys[: position + 1], values):
            state *= DECAY
            state += np.outer(key, value - key @ state if self.core is delta_rule else value)
        return query @ state


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    core, windows = pick(SOFTMAX * 2 + LINEAR), rng.random() < 0.2
    blockings = TOKEN_BLOCKINGS * 2 if core in SOFTMAX else [at_once] * 8 + [by_example]
    time = 8 if windows else pick([4, 6])
    return Spelling(
        seed,
        # With a width of 1, a linear attention's state is a vector, like that of any recurrent network.
        (pick([1, 2, 3, 4]), time, pick([1, 2, 3, 4]), pick([1, 2, 4] if core in SOFTMAX else [2, 4])),
        pick([split, split_fused, split_flat]),
        core,
        pick(blockings + HEAD_BLOCKINGS),
        pick(PROJECTIONS),
        pick(STACKS),
        windows,
        rounded=rng.random() < 0.2,
        decoding_stack=pick(STACKS) if rng.random() < 0.2 else None,
    )
