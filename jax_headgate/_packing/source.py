"""A network and a study as a `Source` for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace

import jax
import numpy as np

from .._chains.stages import Chain, ChainRequest
from .._checkpoints.loading import checkpoint_digest
from .._engine import Devices
from .._networks.network import Network
from .._parts import EDGES, Layout
from .._prompts.digests import digests_of_examples, digests_of_positions
from .._prompts.study import Study
from .._prompts.task import task_of
from .._prompts.warnings import warnings_of_study
from .._support.digest import digest
from .._support.pytrees import Array, node, static
from .._transform.changes.chains import with_changes
from .._transform.gate.dictionary import Dictionary, decoder_digest, dictionaries_of
from .batching import make_batches
from .footprint import NetworkSizes
from .means import means_for
from .writer import PackWriter


@node
class PromptSource:
    """The `Source` of a pretrained model. That protocol documents most of these methods."""

    network: Network
    study: Study = static()
    sizes: NetworkSizes = static()
    layout: Layout = static()
    means: tuple[Array, ...] | None = None
    """A `(groups, unit, dim)` table for each row of gates, or where edges are gated, for each row of senders."""
    dictionaries: Mapping[str, Dictionary] = field(default_factory=dict)
    """The user's dictionaries, by the names of their hosts."""

    @classmethod
    def of(cls, network: Network, study: Study) -> "PromptSource":
        selection, dictionaries = study.selection, {}
        if selection.features:
            dictionaries = dictionaries_of(selection, network.layout_of_parts(selection.with_hosts()))
            # Studies are kept in caches, where the user's functions would keep their weights alive.
            study = replace(study, selection=replace(selection, features=()))
        return cls(network, study, NetworkSizes.of(network), network.layout_of_gates(selection), None, dictionaries)

    @property
    def examples(self) -> tuple[str, ...]:
        return self.study.labels

    @property
    def positions(self) -> tuple[int, ...]:
        return self.study.positions

    @property
    def n_prompt_positions(self) -> int:
        return self.study.longest

    def check_positions(self) -> None:
        """The position of every token of a prompt is known."""

    def named_positions(self) -> Mapping[str, np.ndarray]:
        return self.study.named_positions()

    @property
    def causal(self) -> bool:
        return self.network.task == "causal"

    @property
    def settings(self) -> Mapping[str, object]:
        return {**self.study.settings, "dtype": self.network.precision.dtype.name}

    def chains(self, request: ChainRequest) -> Sequence[Chain]:
        if self.study.metric is None:
            raise ValueError('this experiment has no metric to measure: make it with one, such as `metric="kl"`')
        # An accelerator would wait for the host between small calls. A gradient would redo all in a call.
        joined = request.forward_only and request.platform != "cpu"
        chains = []
        for batch in make_batches(self.sizes, self.study, request):
            writer = PackWriter(self.network, batch.pack, self.study, dictionaries=self.dictionaries)
            calls, output, other_output = writer.write(self.means, joined)
            chain = Chain(
                given=writer.given,
                calls=calls,
                output=output,
                examples=batch.examples,
                rows=len((batch.pack.encoder or batch.pack.live).depth),
                working_bytes=batch.footprint.working,
                kept_bytes=batch.footprint.kept,
                redoable_bytes=batch.footprint.redoable,
                other_output=other_output if self.study.runs_are_comparable else None,
            )
            if batch.footprint.changes is not None:
                has_normed_senders = self.sizes.norms_attention and self.study.selection.edges
                chain = with_changes(chain, batch.footprint.changes, request, has_normed_senders)
            chains.append(chain)
        return chains

    def with_means(self, devices: Devices | None) -> "PromptSource":
        """Return the same source with the means that its ablation needs, which takes a forward pass.

        Inside a JAX transform there are no `devices`, and the pass becomes part of the caller's program.
        """
        means = means_for(self.network, self.sizes, self.study, devices, self.dictionaries)
        return replace(self, means=means, study=replace(self.study, given_tables=None))

    def with_edges(self, devices: Devices) -> "PromptSource":
        """Return the same model, prompts and ablation, with gates on the edges."""
        if self.study.selection.edges:
            return self
        if self.study.given_groups is not None:
            raise ValueError('edges need a given reference for every sender: make the experiment with `parts="edge"`')
        self.study.ablation.check_layout(self.network.layout_of_parts(EDGES))
        source = PromptSource.of(self.network, replace(self.study, selection=EDGES))
        return source if self.means is None else source.with_means(devices)

    def identity(self) -> bytes:
        study = self.study
        # Hashing weights takes a second for each gigabyte, so it is left for those that have been edited.
        weights = checkpoint_digest(self.network)
        if not weights:
            weights = digest(jax.tree.structure(self.network), *jax.tree.leaves(self.network))
        metric = None if study.metric is None else study.metric.identity()
        other_prompts = None if study.reference_study is None else study.reference_study.samples
        given = () if study.given_groups is None else self.means or ()
        references = digest(*study.ablation.identity(), other_prompts, *given)
        inputs = digest(study.samples, study.row_indices)
        dictionaries = [self.dictionaries[host].identity() for host in study.selection.hosts]
        return digest(weights, self.network.precision, inputs, metric, study.selection, references, *dictionaries)

    def example_digests(self) -> Mapping[str, Sequence[str]]:
        return digests_of_examples(self.study)

    def provenance(self) -> Mapping[str, object]:
        study = self.study
        found = {"model": study.model.record_of(self.network)}
        if study.metric is not None and (record := study.metric.record(study.n_given_rows)):
            found["metric"] = record
        if self.dictionaries:
            by_host = self.dictionaries.items()
            found["dictionaries"] = {host: decoder_digest(each.decoder_weights) for host, each in by_host}
        return found

    def position_record(self) -> Mapping[str, object]:
        return digests_of_positions(self.study)

    def position_tokens(self) -> list[str] | None:
        study = self.study
        try:
            tokens = study.spell(study.samples[0].prompt.tokens)
        except ValueError:
            return None  # Prompts that are token ids need no tokenizer, and the checkpoint may have none.
        return [""] * (study.longest - len(tokens)) + tokens + [""] * (len(study.positions) - study.longest)

    def task(self) -> Mapping[str, object]:
        return task_of(self.study, self.position_tokens())

    def warnings(self, baseline: np.ndarray) -> list[str]:
        warnings = warnings_of_study(self.study, baseline)
        if self.study.model.has_rounded(self.network):
            warnings.append(
                "the checkpoint's float32 weights did not fit in memory, so these are the effects in a copy that was "
                "rounded to 16 bits: for the model's own, raise `memory=`, or use more or larger devices"
            )
        return warnings
