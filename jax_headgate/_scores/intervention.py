"""What a run did to the parts that it changed. Every word for that, and the meaning of every sign, comes from here.

A part's output `h` becomes `g*h + (1-g)*r`. When restoring, `h` is its value on the counterfactual, and `r` its value
on the true prompt. So the same gate can take away what a part does for the task, or give more of it:

    gate       ablating             restoring
    below 0    reversed    (less)   over-restored    (more)
    0          ablated     (less)   restored         (more)
    0 to 1     weakened    (less)   partly restored  (more)
    above 1    amplified   (more)   pushed further from the true prompt  (less)

A run that steers has a reference of its own making, so it gives neither more nor less of what a part does.
"""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from .._metrics import Metric
from .data import ScoreData


class Verb(NamedTuple):
    past: str
    """The word in "the head was ablated"."""
    gerund: str
    """The word in "ablating the head"."""


class Sign(NamedTuple):
    word: str
    colour: str
    opposite: str


_POSITIVE, _NEGATIVE = Sign("positive", "blue", "negative"), Sign("negative", "red", "positive")
_SET_LABEL = re.compile(r"(?P<side>without|only) (?P<names>.+?)(?P<suffix>, scale (?P<scale>-?[\d.]+(e[-+]\d+)?))?")


class Intervention(NamedTuple):
    """Whether a run restores or steers, and the range of the gates that it gave to the parts that it changed."""

    restores: bool
    lowest: float = 0.0
    highest: float = 0.0
    steers: bool = False

    @property
    def at_gate_zero(self) -> "Intervention":
        return self._replace(lowest=0.0, highest=0.0)

    @property
    def gate(self) -> float | None:
        """The gate of every changed part, or `None` if they had several."""
        return self.lowest if self.lowest == self.highest else None

    @property
    def verb(self) -> Verb:
        gate = self.gate
        if self.steers:
            return Verb("steered", "steering")
        if gate is None:
            return Verb("gated", "gating")
        if gate == 1:
            return Verb("left as it is", "leaving alone")
        if gate > 1:
            ablating = Verb("amplified", "amplifying")
            restoring = Verb("pushed further from the true prompt", "pushing away")
        elif gate > 0:
            ablating, restoring = Verb("weakened", "weakening"), Verb("partly restored", "partly restoring")
        elif gate == 0:
            ablating, restoring = Verb("ablated", "ablating"), Verb("restored", "restoring")
        else:
            ablating, restoring = Verb("reversed", "reversing"), Verb("over-restored", "over-restoring")
        return restoring if self.restores else ablating

    @property
    def gives_more(self) -> bool | None:
        """Whether the model gets more of what the parts do on the true prompt. It is `None` if that is unknown."""
        if self.steers:
            return None
        if self.highest < 1:
            return self.restores
        if self.lowest > 1:
            return not self.restores
        return None

    def helpful_sign(self, metric: Metric | None) -> Sign | None:
        """Find the sign of the effect of a part that helps the model. It is `None` if the sign does not tell."""
        if metric is None or metric.higher_is_better is None or metric.is_flat_at_baseline or self.gives_more is None:
            return None
        return _POSITIVE if metric.higher_is_better == self.gives_more else _NEGATIVE


def settings_of_run(scores: ScoreData) -> Mapping[str, Any]:
    """Return a run's settings. A comparison holds those of two runs, and the first stands for both."""
    first = scores.settings.get("first")
    return first if isinstance(first, Mapping) else scores.settings


def intervention_of(scores: ScoreData) -> Intervention:
    """Read from a result what its run did. The settings of a result that a user built may hold anything."""
    settings = settings_of_run(scores)
    restores, scale = bool(settings.get("restore")), settings.get("scale")
    steering = "steering" in settings
    if "gate_range" in scores.details:
        lowest, highest = scores.details["gate_range"]
        return Intervention(restores, lowest, highest, steering)
    if isinstance(scale, Real):
        return Intervention(restores, float(scale), float(scale), steering)
    if scores.labels[:1] == ("set 0",):
        # Earlier releases did not record the values in an array of gates.
        return Intervention(restores, -math.inf, math.inf)
    return Intervention(restores, steers=steering)


def reworded(label: str, restores: bool, steers: bool = False) -> str:
    """Make a set's label true of its run. "Without" and "only" suit just a run that takes parts away.

    Programs look sets up by those labels, and stored runs have them, so they stay wherever they are true.

    >>> reworded("only 0.0", restores=True), reworded("without 3.4, scale 1.5", restores=False)
    ('restoring all but 0.0', 'amplifying 3.4, scale 1.5')
    >>> reworded("without 3.4, scale 0.5", restores=False), reworded("3 removed (25%)", restores=True)
    ('without 3.4, scale 0.5', '3 restored (25%)')
    """
    takes_away, verb = not (restores or steers), Intervention(restores, steers=steers).verb
    if not takes_away and re.fullmatch(r"\d+ removed \(\d+%\)", label):
        return label.replace("removed", verb.past)
    if not takes_away and re.fullmatch(r"\d+ \w+( of the first \d+)?", label):
        return f"{verb.gerund} all but {label}"
    found = _SET_LABEL.fullmatch(label)
    if found is None:
        return label
    scale = float(found["scale"] or 0)
    if takes_away and 0 <= scale < 1:
        return label
    names = found["names"]
    if found["side"] == "only":
        names = "all" if names == "none" else f"all but {names}"
    return f"{Intervention(restores, scale, scale, steers).verb.gerund} {names}{found['suffix'] or ''}"
