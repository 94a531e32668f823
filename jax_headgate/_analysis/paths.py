"""Whose output do these receivers use? Path patching, as in Wang et al. 2022."""

import numpy as np

from .._experiment import Experiment, opened, running, with_source
from .._parts import HeadNames, Name, parse_names, split_names
from .._parts.edges import EdgeLayout
from .._parts.names import ARROW
from .._scores import Scores
from .._support.arguments import public
from .paths_words import PATHS
from .results import summarise_each
from .targets import Targets


@public()
def paths(experiment: Experiment, into: HeadNames) -> Scores:
    """Find the effect of each sender through some receivers, by ablating its edges into all of them together.

    >>> [name for name, _ in sorted(hg.paths(experiment, "mlp.0").top())]
    ['0.0', '0.1', '0.2', '0.3', 'embed']

    Args:
        experiment: a decoder-only model from `load_model`, or a function whose stream is a plain sum.
            Its `parts` are ignored.
        into: receivers such as `"q.9.6"`, `"k.9.6"`, `"v.9.6"`, `"mlp.9"` and `"out"`, or patterns such as `"q.9.*"`.
            With a position, as in `"v.8.6@S2"`, only what they read at that token is ablated.

    Returns:
        `Scores` that are named by sender: `embed`, heads and MLPs. A sender that comes after all the receivers has no
        effect to give, and is NaN in `effect`.
    """
    source, devices = opened(experiment)
    with running(with_source(experiment, source.with_edges(devices))) as runner:
        layout = runner.layout
        assert isinstance(layout, EdgeLayout)
        names = split_names(into)
        if not names:
            raise ValueError("name at least one receiver, such as out")
        patterns = [
            str(Name(f"*{ARROW}{receiver}", name.position))
            for name in parse_names(names)
            for receiver in layout.receivers_like(name.subject)
        ]
        edges = Targets.named(runner, patterns)

        rows, columns = edges.heads.T
        sender_of = columns % np.array([layout.n_senders(row) for row in range(len(layout))])[rows]
        senders = np.unique(sender_of)
        found = runner.evaluate(
            edges.in_sets([np.flatnonzero(sender_of == sender) for sender in senders]), label="paths"
        )
        settings = {"into": names, **edges.positions.settings}
        targets = Targets.of(layout.senders)[senders]
        return summarise_each(runner, PATHS, targets, found.baseline, found.per_example, settings=settings)
