"""`trace`: any function as a source of stages for the engine."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._layout import Layout
from .._stages import ABLATIONS, Chain, Key, Scope, Site, Stage
from . import _references
from ._cut import Gap
from ._gated import unclear
from ._plan import NOWHERE, Plan, Sized
from ._program import Skeleton, split
from ._trials import check_examples_are_independent, example_axes


@dataclass(frozen=True, eq=False)
class _Setting:
    """What is static in a source."""

    plan: Plan
    ablation: str
    positions: Sequence[np.ndarray]
    position_labels: tuple[int, ...]
    templates: np.ndarray | None
    masked: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Traced:
    """Implements `Source`."""

    arrays: Sequence[Any]
    consts: Sequence[Any]
    counterfactual: Mapping[int, Any]
    """The arrays that differ from `arrays`, by number. Only patching keeps them."""
    means: Sequence[Any]
    setting: _Setting = field(metadata={"static": True})

    @property
    def layout(self) -> Layout:
        return self.setting.plan.program.layout

    @property
    def examples(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.setting.plan.n_examples)))

    @property
    def positions(self) -> tuple[int, ...]:
        return self.setting.position_labels

    @property
    def causal(self) -> bool:
        return False

    @property
    def settings(self) -> Mapping[str, Any]:
        fn = self.setting.plan.fn
        name = getattr(fn, "__qualname__", type(fn).__qualname__)
        return {"function": name, "ablation": self.setting.ablation, "masked": self.setting.masked}

    def chains(self, scope: Scope) -> Sequence[Chain]:
        plan = self.setting.plan
        if scope.by_position:
            for place, view in zip(plan.program.places, plan.views(plan.first_size)):
                if place.repeats or not view.clear:
                    raise unclear(place, "gate by position")
        if not plan.split_arrays:
            return [self._chain(np.arange(plan.n_examples), plan.n_examples, scope)]
        wanted = np.array(scope.examples, int)
        size = self._batch_size(scope)
        return [self._chain(wanted[start : start + size], size, scope) for start in range(0, len(wanted), size)]

    def _batch_size(self, scope: Scope) -> int:
        """One size for all batches, so that they share their programs; as even as fits."""
        plan, count = self.setting.plan, max(1, len(scope.examples))
        length = max(view.shape[1] for view in plan.views(plan.first_size))
        most = scope.rows // length
        while True:
            most = max(1, most // plan.multiple) * plan.multiple
            size = math.ceil(count / math.ceil(count / most) / plan.multiple) * plan.multiple
            need = self._need(plan.sized(size))
            if need <= scope.memory or size == plan.multiple:
                return size
            most = min(size - 1, size * max(scope.memory, 0) // need)

    def _kept(self, sized: Sized) -> int:
        extra = sized.cut.kept_bytes - sized.cut.shared_bytes
        if self.setting.ablation == "patch":
            return 2 * sized.cut.kept_bytes
        return sized.cut.kept_bytes + (extra if self.setting.ablation == "template" else 0)

    def _need(self, sized: Sized) -> int:
        return 2 * self._kept(sized) + 3 * sized.cut.working_bytes

    def _chain(self, examples: np.ndarray, size: int, scope: Scope) -> Chain:
        setting, plan = self.setting, self.setting.plan
        picked = np.pad(examples, (0, size - len(examples)), mode="edge")
        # Slicing a scan's weights once is faster, but must leave most of the memory to configurations.
        sized = plan.sized(size, lean=False)
        if self._need(sized) > scope.memory or sized.cut.shared_bytes > scope.memory // 4:
            sized = plan.sized(size)
        given = plan.given(sized, self.arrays, self.consts, picked)
        gaps = [step for step in sized.cut.steps if isinstance(step, Gap)]
        first: list[Stage] = []
        references: dict[Gap, Key] = {}
        if setting.ablation == "patch":
            given.update({("other", i): plan.pick(i, x, picked) for i, x in self.counterfactual.items()})
            first, references = _counterfactual_pass(sized, self.counterfactual, plan)
        elif setting.ablation != "zero":
            for row, mean in enumerate(self.means):
                given["mean", row] = mean if setting.templates is None else mean[setting.templates[picked]]
            references = {gap: ("mean", gap.row) for gap in gaps}

        def site(gap: Gap) -> Site:
            example = None
            if _references.follows_examples(plan, gap.place) or plan.n_examples == 1:
                example = picked[:, None].astype(np.int32)
            position = setting.positions[gap.row] if sized.views[gap.place].clear else NOWHERE
            position = position[picked] if len(position) > 1 else position
            return Site(gap.row, gap.heads, gap.result, example, position, references.get(gap))

        steps = [*first, *(step if isinstance(step, Stage) else site(step) for step in sized.cut.steps)]
        # The counterfactual pass reads what the first stages make of the weights.
        steps = _in_order(steps, given)
        read = {key for step in steps for key in step.reads}
        return Chain(
            {key: value for key, value in given.items() if key in read},
            # All that lies between two sites is one stage already.
            tuple((step,) for step in steps),
            sized.cut.output,
            examples,
            rows=max(view.shape[0] * view.shape[1] for view in sized.views),
            working_bytes=sized.cut.working_bytes,
            kept_bytes=self._kept(sized),
        )


def _in_order(steps: Sequence[Stage | Site], given: Mapping[Key, Any]) -> list[Stage | Site]:
    """The same steps, each moved after those that it reads from."""
    writer = {key: step for step in steps for key in step.writes}
    ordered: dict[Stage | Site, None] = {}

    def add(step: Stage | Site) -> None:
        for key in step.reads:
            if key not in given and writer[key] not in ordered:
                add(writer[key])
        ordered[step] = None

    for step in steps:
        add(step)
    return list(ordered)


def _counterfactual_pass(sized: Sized, changed: Mapping[int, Any], plan: Plan) -> tuple[list[Stage], dict[Gap, Key]]:
    """The model's own stages on the counterfactual, with no sites between, and the heads that they give."""
    gaps = [step for step in sized.cut.steps if isinstance(step, Gap)]
    names: dict[Key, Key] = {number: ("other", number) for number in changed}
    stages = []
    for step in sized.cut.steps[: sized.cut.steps.index(gaps[-1]) + 1]:
        if isinstance(step, Gap):
            names[step.result] = names.get(step.heads, step.heads)
        elif any(key in names for key in step.reads):
            reads = tuple(names.get(key, key) for key in step.reads)
            names.update({key: ("other", key) for key in step.writes})
            stages.append(Stage(step.fn, reads, tuple(names[key] for key in step.writes)))
    references = {gap: names[gap.result] for gap in gaps}
    for row in range(len(plan.program.layout)):
        branches = [gap for gap in gaps if gap.row == row]
        if len({gap.place for gap in branches}) > 1:
            place = plan.program.places[branches[0].place]
            if place.repeats:
                raise unclear(place, "patch it across the branches of a `cond`")
            reads = tuple(names.get(key, key) for gap in branches for key in (gap.heads, gap.taken))
            stages.append(Stage(_references.choose, reads, (("chosen", row),)))
            references.update(dict.fromkeys(branches, ("chosen", row)))
    return stages, references


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    ablation: str = "zero",
    counterfactual: Sequence[Any] | None = None,
    mask: Any = None,
    templates: Sequence[Hashable] | None = None,
    example_args: Sequence[int] | int | None = None,
) -> Traced:
    """Cut `fn(*args)`, which returns one number for each example, into stages.

    Args:
        ablation: what stands in for a head at gate 0. `"zero"`; `"mean"`, its mean over the real tokens of
            `args`; `"patch"`, its output on `counterfactual`; `"template"`, its mean at each position over
            the counterfactuals that have the same label in `templates`.
        counterfactual: a tuple of arguments with the shapes of `args`, and the same padding.
        mask: `(examples, positions)`, true on real tokens; or a dict of them by stack, or a list by layer.
        templates: a label for each example.
        example_args: which of `args` have a leading example axis in every array, and so can be split.
    """
    _check_options(ablation, counterfactual, templates)
    originals, arguments = split((tuple(args), {}))
    arrays = [jnp.asarray(array) for array in originals]
    changed = {} if counterfactual is None else _changed(counterfactual, originals, arguments)
    types = tuple(map(jax.typeof, arrays))
    plan = Plan(fn, arguments, types, _example_arrays(args, example_args), frozenset(changed))
    consts = [jnp.asarray(const) for const in plan.consts]
    if plan.split_arrays:
        check_examples_are_independent(plan, arrays, consts)
    plan.settle(example_axes(plan, arrays, consts))

    masks = _references.layer_masks(plan, mask)
    numbers, means = None, []
    if ablation == "mean":
        means = _references.means(plan, arrays, consts, masks)
    elif templates is not None:
        numbers = _references.template_numbers(plan, templates, masks)
        others = [changed.get(i, array) for i, array in enumerate(arrays)]
        means = _references.template_means(plan, others, consts, numbers)
    positions, labels = _references.positions(plan, masks)
    setting = _Setting(plan, ablation, positions, labels, numbers, mask is not None)
    return Traced(arrays, consts, changed if ablation == "patch" else {}, means, setting)


def _check_options(ablation: str, counterfactual: Any, templates: Any) -> None:
    if ablation not in ABLATIONS:
        raise ValueError(f"ablation must be one of {', '.join(ABLATIONS)}, not {ablation!r}")
    uses = {
        "counterfactual": (counterfactual, ("patch", "template")),
        "templates": (templates, ("template",)),
    }
    for name, (value, ablations) in uses.items():
        if value is None and ablation in ablations:
            raise ValueError(f"ablation={ablation!r} needs `{name}`")
        if value is not None and ablation not in ablations:
            wanted = " or ".join(map(repr, ablations))
            raise ValueError(f"ablation={ablation!r} would ignore `{name}`; did you mean ablation={wanted}?")


def _changed(counterfactual: Any, arrays: Sequence[Any], arguments: Skeleton) -> dict[int, Any]:
    """The counterfactual's arrays, except those that it shares with the arguments."""
    args = arguments.fill(arrays)[0]
    if not isinstance(counterfactual, tuple | list) or len(counterfactual) != len(args):
        raise ValueError(f"counterfactual must be a tuple of {len(args)} arguments, like those of the function")
    others, skeleton = split((tuple(counterfactual), {}))
    if not skeleton.matches(arguments):
        raise ValueError("counterfactual must have the structure of the arguments, and differ only in its arrays")
    owners = [i for i, arg in enumerate(args) for _ in split(arg)[0]]
    changed = {i: jnp.asarray(other) for i, other in enumerate(others) if other is not arrays[i]}
    for i, other in changed.items():
        kind = jax.typeof(arrays[i])
        if (kind.shape, kind.dtype) != (other.shape, other.dtype):
            raise ValueError(
                f"argument {owners[i]} holds {kind.dtype} of shape {kind.shape}, but its counterfactual "
                f"holds {other.dtype} of shape {other.shape}. They must match, so that positions line up."
            )
        if kind.sharding.mesh.explicit_axes:
            changed[i] = jax.device_put(other, arrays[i].sharding)
    return changed


def _example_arrays(args: Sequence[Any], example_args: Sequence[int] | int | None) -> frozenset[int]:
    if example_args is None:
        return frozenset()
    chosen = [operator.index(i) for i in np.atleast_1d(example_args)]
    if not chosen or not all(-len(args) <= i < len(args) for i in chosen):
        raise ValueError(f"example_args must be indices among the {len(args)} arguments, not {example_args}")
    owned = [(i, array) for i, arg in enumerate(args) for array in split(arg)[0]]
    indices = {i % len(args) for i in chosen}
    shapes = {number: array.shape for number, (i, array) in enumerate(owned) if i in indices}
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) != 1 or counts & {(), (0,)} or not indices <= {i for i, _ in owned}:
        raise ValueError(
            f"the arguments {sorted(indices)} must hold arrays with one leading example axis, but their "
            f"shapes are {list(shapes.values())}"
        )
    return frozenset(shapes)
