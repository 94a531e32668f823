"""The tables that stand in for a pretrained model's parts under mean and template ablation."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._ablations.averaging import Recording, average
from .._ablations.given import filled_with_means
from .._chains.stages import ChainRequest
from .._engine import Devices
from .._networks.network import Network
from .._parts import part_of
from .._prompts.study import Study
from .._support.memory import show_bytes
from .._support.pytrees import Array
from .._transform.gate.dictionary import Dictionary
from .batching import PackedBatch, make_batches
from .footprint import NetworkSizes
from .writer import PackWriter


def means_for(
    network: Network, sizes: NetworkSizes, study: Study, devices: Devices | None, dictionaries: Mapping[str, Dictionary]
) -> tuple[Array, ...]:
    """Return a `(groups, unit, dim)` table for each row that has a reference."""

    def averaged(prompts: Study) -> tuple[Array, ...]:
        plain = replace(prompts, selection=study.selection, given_tables=None, given_groups=None)
        return _averaged(network, sizes, plain, devices, dictionaries)

    if study.given_tables is not None:
        return filled_with_means(study.given_tables, lambda: averaged(study))
    other = study.reference_study
    if not study.ablation.by_template:
        return averaged(other or study)
    if other is None:
        return averaged(study.of_counterfactuals())
    groups = _matching_groups(study, other)
    return tuple(table[groups] for table in averaged(other))


def _matching_groups(study: Study, other: Study) -> np.ndarray:
    """For each template and position of a study, find its group among the means of other prompts.

    The other prompts number their templates and positions in their own way.
    """
    their_numbers = {sample.template: number for sample, number in zip(other.samples, other.template_numbers)}
    our_templates = dict.fromkeys(sample.template for sample in study.samples)
    n_their_positions = len(other.positions)
    # No template's tokens go past its counterpart's, so the groups that are clipped are never read.
    depths = np.minimum(np.arange(len(study.positions)), n_their_positions - 1)
    return np.concatenate([their_numbers[template] * n_their_positions + depths for template in our_templates])


def _averaged(
    network: Network, sizes: NetworkSizes, study: Study, devices: Devices | None, dictionaries: Mapping[str, Dictionary]
) -> tuple[Array, ...]:
    """Run every sample once, and average each part, either over all tokens or by template and position."""

    def recording(batch: PackedBatch) -> Recording:
        return PackWriter(network, batch.pack, study, narrow=False, dictionaries=dictionaries).record()

    shapes = []
    for layer in network.layout_of_parts(study.selection).layers:
        dim = len(study.positions) if part_of(layer).is_over_keys else layer.head_dim
        shapes.append((study.n_groups, len(layer.heads), dim))
    examples = range(len(study.samples))
    if devices is None:
        batches = make_batches(sizes, study, ChainRequest(tuple(examples), rows=sys.maxsize, memory=sys.maxsize))
        return average(map(recording, batches), shapes)

    # The totals are held twice while they are added to, and the means have a copy on the host.
    table_bytes = 2 * 4 * sum(map(math.prod, shapes))
    if table_bytes >= devices.memory:
        raise MemoryError(
            f"the means need {show_bytes(table_bytes)}, but the budget leaves {show_bytes(devices.memory)} "
            "beside the weights: raise `memory=`, or use fewer templates"
        )
    request = devices.request(examples, forward_only=True)
    batches = make_batches(sizes, study, replace(request, memory=request.memory - table_bytes))
    devices.require_bytes(table_bytes + max(batch.footprint.working for batch in batches))
    return average(map(recording, batches), shapes, devices.workers[0].place)
