"""What does a part hold?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from .._chains.taps import Projection, Reader, Tap
from .._engine import Devices, Inventory, full_gates
from .._experiment import Experiment, opened
from .._packing.reader import PromptReader
from .._packing.source import PromptSource
from .._parts import HeadNames, Layer, Layout, Point, part_of, parts_in
from .._parts.features import FeaturePart
from .._parts.gate_array import made_for_other_parts
from .._parts.layout import part_words
from .._support.arguments import WrongType, public
from .._support.memory import host_memory, show_bytes
from .._transform.gate.tables import own_rows
from .._transform.stage.reader import FunctionReader
from .._transform.stage.source import AnyFunction
from .record_names import Wanted, WantedNames
from .steering import refuse_unsteered
from .targets import Positions, Targets

# A result on an accelerator's host may take this share of the host's memory.
_HOST_SHARE = 0.75


@public()
def record(
    experiment: Experiment, names: HeadNames, gates: ArrayLike | None = None, *, written: bool = False
) -> dict[str, np.ndarray]:
    """Record the activations of some heads or other parts on the experiment's examples.

    >>> found = hg.record(experiment, "1.2, resid.2@-1")
    >>> found["1.2"].shape, found["resid.2@-1"].shape
    ((4, 7, 4), (4, 16))

    Args:
        experiment: any experiment. A loaded model needs no metric, and so its prompts need no answers. With `restore`,
            the run that is recorded is that of the counterfactuals.
        names: names or wildcards, each of which may have a position. They may be of any part but `pattern`, whether
            or not the experiment gates it. `"out"` is the residual stream after the last layer.
        gates: record under these gates, with the experiment's ablation. They are shaped as for `experiment(gates)`,
            and so follow `experiment.layout`. A part that they ablate gives the value that takes its place.
        written: for a head or a neuron, give what it adds to the residual stream: its output after its projection,
            without the bias.

    Returns:
        A float32 array for each name, in the order of `names`, with wildcards spelt out. It is `(examples, positions,
        dim)`, aligned as `experiment.positions`, or `(examples, dim)` for a name with a position. It is NaN where an
        example has no token.
    """
    source, devices = opened(experiment)
    inventory = Inventory(source)  # type: ignore[arg-type]
    asked = WantedNames(names, parts_in(source.layout))
    given_gates = _checked_gates(inventory, gates)
    if given_gates:
        refuse_unsteered(source, _gated_targets(source.layout, given_gates))  # type: ignore[arg-type]
    selection = asked.selection(gated=[source.layout.layers[row] for row in given_gates])
    reader: Reader
    reader = PromptReader(source, selection) if isinstance(source, PromptSource) else FunctionReader(source, selection)
    by_row = _gates_by_name(source, given_gates)

    keys, groups = asked.find(reader.layout)
    positions = Positions.called(inventory, asked.positions)
    projections = reader.projections(_rows_to_project(groups)) if written else {}
    results = [_Result(group, inventory, positions, projections.get(group.row.name)) for group in groups]
    reserved = _check_room(sum(result.n_bytes for result in results), devices)
    for result in results:
        result.allocate()

    request = devices.request(range(len(inventory.examples)), forward_only=True)
    request = replace(request, memory=request.memory - reserved)
    for tapped in reader.passes({group.row.name for group in groups}, by_row, request):
        devices.require_bytes(reserved + tapped.least_bytes, tapped.n_examples)
        values = tapped.run(by_row, devices.workers[0].place)
        for result in results:
            tap = tapped.taps[result.wanted.row.name]
            result.fill(tap, np.asarray(values[tap.key], np.float32))
        del values  # The next batch needs this memory.

    arrays = {key: array for result in results for key, array in zip(result.wanted.keys, result.array)}
    return {key: arrays[key] for key in keys}


def _checked_gates(inventory: Inventory, gates: ArrayLike | None) -> dict[int, np.ndarray]:
    """Check a user's gates, and return the `(unit, examples or 1, positions or 1)` of each row that they change."""
    if gates is None:
        return {}
    layout = inventory.layout
    try:
        array = np.asarray(gates, np.float32)
    except (TypeError, ValueError):
        raise WrongType('gates must be an array of numbers, such as experiment.layout.gates(off="9.6")') from None
    if array.ndim < 2:
        raise WrongType('gates must be an array such as experiment.layout.gates(off="9.6"), with a row for each layer')
    if layout.unit == "edge":
        raise ValueError(
            "under gates on edges, each receiver reads a stream of its own, so there is no one run to record: leave "
            'out the gates, or make the experiment with `parts="head,mlp"`'
        )
    _refuse_other_parts(gates, layout)
    full = full_gates(array, layout, len(inventory.examples), len(inventory.positions))
    if full.shape[3] > 1:
        inventory.check_positions()
    rows = {row: full[row, np.array(layer.heads, int)] for row, layer in enumerate(layout.layers)}
    if not all(np.isfinite(each).all() for each in rows.values()):
        raise ValueError("the gates must be finite")
    return {row: each for row, each in rows.items() if (each != 1).any()}


def _refuse_other_parts(gates: ArrayLike, layout: Layout) -> None:
    """Refuse an array that another layout made. Its shape may fit, since a head has one query, one key and so on."""
    own = part_words(layout)
    if (theirs := made_for_other_parts(gates, own)) is not None:
        raise ValueError(
            f"these gates were made for the parts {','.join(theirs)}, but the experiment's are for "
            f"{','.join(own)}: make them with experiment.layout.gates, or change the experiment's `parts=`"
        )


def _gated_targets(layout: Layout, gates: Mapping[int, np.ndarray]) -> Targets:
    """Find the units whose gate is not 1 at every token."""
    targets = Targets.of(layout)
    is_gated = np.zeros(len(targets), bool)
    for row, of_row in gates.items():
        is_gated[targets.rows == row] = (of_row != 1).any(axis=(1, 2))
    return targets[is_gated]


def _gates_by_name(source: PromptSource | AnyFunction, gates: Mapping[int, np.ndarray]) -> dict[str, np.ndarray]:
    """Name the rows of some gates. With `tie`, one row of gates serves all the layers that share its weights."""
    layout: Layout = source.layout
    rows: Sequence[int] = range(len(layout))
    if isinstance(source, AnyFunction) and source.method.tie:
        layout = source.each_bound()[0].staged.traced.layout
        rows = own_rows(layout)
    return {layer.name: gates[row] for layer, row in zip(layout.layers, rows) if row in gates}


def _rows_to_project(groups: Sequence[Wanted]) -> list[Layer]:
    """List the rows that `written=True` changes. A whole part, such as an MLP, is in the stream's terms already."""
    rows = []
    for row in dict.fromkeys(group.row for group in groups):
        part = part_of(row)
        if isinstance(part, FeaturePart):
            raise ValueError("what a feature writes depends on its decoder: record features without `written=True`")
        if part.point in (Point.HEADS, Point.MLP_HIDDEN):
            rows.append(row)
        elif not part.is_whole:
            name = row.name_of(row.heads[0])
            raise ValueError(f"parts such as {name} add nothing to the stream: record them without `written=True`")
    return rows


def _check_room(n_bytes: int, devices: Devices) -> int:
    """Refuse a result that would not fit. Return how much of the budget it takes, which is none on an accelerator."""
    is_in_budget = devices.workers[0].devices[0].platform == "cpu"
    room = devices.memory if is_in_budget else int(_HOST_SHARE * host_memory())
    if n_bytes >= room:
        limit = "the budget leaves" if is_in_budget else "the host can spare"
        remedies = "name fewer parts, give each a position such as @-1, or use fewer examples"
        if is_in_budget:
            remedies += ", or raise `memory=`"
        raise MemoryError(
            f"the recorded arrays would take {show_bytes(n_bytes)}, but {limit} {show_bytes(room)}: {remedies}"
        )
    return n_bytes if is_in_budget else 0


@dataclass
class _Result:
    """The arrays of some units of one row, which are filled in a batch at a time."""

    wanted: Wanted
    inventory: Inventory
    positions: Positions
    projection: tuple[Projection, int] | None

    @property
    def shape(self) -> tuple[int, ...]:
        wanted = self.wanted
        by_position = (len(self.inventory.positions),) if wanted.position is None else ()
        dim = wanted.row.head_dim if self.projection is None else self.projection[1]
        return len(wanted.columns), len(self.inventory.examples), *by_position, dim

    @property
    def n_bytes(self) -> int:
        return 4 * math.prod(self.shape)

    def allocate(self) -> None:
        self.array = np.full(self.shape, np.nan, np.float32)

    def fill(self, tap: Tap, value: np.ndarray) -> None:
        """Copy in the wanted tokens of one batch's `(*tokens, unit, dim)` value."""
        wanted, tokens = self.wanted, value.shape[:-2]
        example, position = np.broadcast_to(tap.example, tokens), np.broadcast_to(tap.position, tokens)
        if wanted.position is None:
            is_wanted = position >= 0
            where: tuple[slice | np.ndarray, ...] = np.s_[:, example[is_wanted], position[is_wanted]]
        else:
            indices = self.positions.table[self.positions.labels.index(wanted.position)]
            is_wanted = position == np.broadcast_to(indices, len(self.inventory.examples))[example]
            where = np.s_[:, example[is_wanted]]
        if self.projection is None:
            self.array[where] = value[is_wanted][:, wanted.columns].swapaxes(0, 1)
        else:
            self.array[where] = self.projection[0](value[is_wanted], wanted.columns)
