"""`scores.npz`, which holds all of a `Scores` without pickles, and the version of the format that it needs."""

import dataclasses
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._ablations import ablation_of
from .._metrics import metric_of
from .._parts import Layer, Layout, part_of, parts_in
from .._parts.attention import HEAD
from .._parts.edges import EdgeLayout
from .._parts.feature_rows import FeatureRow
from .._scores import Scores, analysis_of
from .._scores.axes import axes_of
from .._version import FORMAT_VERSION

_ARRAYS = ("effect", "stderr", "per_example", "exact", "baseline_per_example")
_JSON_FIELDS = ("analysis", "axes", "examples", "labels", "settings", "details")
# A release from before one of these settings would take a run that has it for a plain one.
_FORMAT_OF_SETTING = {"parts": 2, "only": 2, "named_positions": 2, "restore": 2, "reference": 2, "reference_rows": 3}
_FORMAT_OF_SETTING |= {"strength": 3, "steering": 3, "new_tokens_only": 3, "data_set": 3}


def format_version(scores: Scores) -> int:
    """Find the earliest format whose readers know all that this run uses. Earlier releases then refuse the run."""
    settings = scores.settings
    versions = [analysis_of(scores).format_version, axes_of(scores).format_version]
    versions += [part_of(layer).format_version for layer in scores.layout.layers]
    versions += [_FORMAT_OF_SETTING.get(name, 1) for name in settings]
    if isinstance(scores.layout, EdgeLayout) and not scores.layout.has_every_mlp:
        versions.append(3)
    if (metric := metric_of(settings)) is not None:
        versions.append(metric.format_version)
    if (ablation := ablation_of(settings)) is not None:
        versions.append(ablation.format_version)
    elif settings.get("ablation"):
        versions.append(FORMAT_VERSION)
    return max(versions)


def pack(scores: Scores) -> bytes:
    """Write the archive. The same result always gives the same bytes."""
    about = {name: getattr(scores, name) for name in _JSON_FIELDS}
    if isinstance(scores.layout, EdgeLayout):
        # The edges follow from their senders, so only those are stored.
        about["edges"] = {"parallel": scores.layout.parallel}
    layers = parts_in(scores.layout).layers
    about["layers"] = list(map(_layer_as_json, layers))
    text = json.dumps(as_json(about, strict=False)).encode()

    arrays: dict[str, Any] = {name: np.ascontiguousarray(getattr(scores, name)) for name in _ARRAYS}
    if any(layer.shares is not None for layer in layers):
        # This changes no number, so it is an array of its own, which a release that does not know it passes over.
        arrays["shares"] = np.array([-1 if layer.shares is None else layer.shares for layer in layers])
    buffer = io.BytesIO()
    np.savez(buffer, about=np.frombuffer(text, np.uint8), **arrays)
    return buffer.getvalue()


def unpack(archive: bytes) -> Scores:
    with np.load(io.BytesIO(archive), allow_pickle=False) as stored:
        arrays = {name: stored[name] for name in _ARRAYS}
        about = json.loads(stored["about"].tobytes())
        shares = stored["shares"].tolist() if "shares" in stored else []
    for fields, row in zip(about["layers"], shares):
        fields["shares"] = None if row < 0 else row

    layout = Layout(tuple(map(_layer_from_json, about.pop("layers"))))
    if edges := about.pop("edges", None):
        layout = EdgeLayout.of(layout, edges["parallel"])
    about |= {name: tuple(about[name]) for name in ("axes", "examples", "labels")}
    return Scores(layout=layout, **arrays, **about)


def as_json(value: object, strict: bool) -> object:
    """Turn arrays and tuples into JSON values. Strict JSON has no NaN or infinity, so there they become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: as_json(item, strict) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_json(item, strict) for item in value]
    if strict and isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _layer_as_json(layer: Layer) -> dict[str, object]:
    fields, part = dataclasses.asdict(layer), part_of(layer)
    # Format 1 has neither of these fields.
    del fields["shares"]
    if part is HEAD:
        del fields["part"]
    # From format 3, a row of thousands of neurons need not list them all.
    if isinstance(layer.heads, range) and part.format_version >= 3:
        fields["heads"] = {"range": [layer.heads.start, layer.heads.stop, layer.heads.step]}
    return fields


def _layer_from_json(fields: dict[str, Any]) -> Layer:
    stored = fields["heads"]
    fields["heads"] = range(*stored["range"]) if isinstance(stored, dict) else tuple(stored)
    layer = FeatureRow(**fields) if "of" in fields else Layer(**fields)
    part_of(layer)  # This refuses a part that only a later release knows.
    return layer
