"""The rows of gates that dictionaries add to a layout. Each has a gate for every feature of one dictionary."""

from dataclasses import dataclass, field

from .features import FEATURE, FEATURE_MARK, host_part
from .layer import Layer, part_of
from .selection import Selection


@dataclass(frozen=True)
class FeatureRow(Layer):
    """The row of a dictionary's features. Its name is the pattern that matches them all, such as `resid.4:*`."""

    of: str = field(default="", kw_only=True)
    """The name of the unit that the dictionary is for."""

    @property
    def name(self) -> str:
        return f"{self.of}{FEATURE_MARK}*"

    def name_of(self, head: int) -> str:
        return f"{self.of}{FEATURE_MARK}{head}"


def row_of_features(host: Layer, name: str, count: int) -> Layer:
    """Make the row for the features of a dictionary, which is for the unit of `host` that has this name."""
    return FeatureRow(host.stack, host.index, range(count), 1, host.source, part=FEATURE, of=name)


def features_in(host: Layer, selection: Selection) -> list[tuple[int, Layer]]:
    """List the rows of features that a selection has for a row's units, each after the index of its unit."""
    counts = {name: count for name, count in selection.feature_counts if host_part(name) is part_of(host)}
    names = map(host.name_of, host.heads) if counts else ()
    return [(column, row_of_features(host, name, counts[name])) for column, name in enumerate(names) if name in counts]
