"""The paths through the library that are checked, and how far each may be from float64.

A path runs the model as a user would, and returns an error for each of its results, such as each head. That is the
mean error over the prompts, as a share of the mean size of that result itself. So a small head must be as right as a
large one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np

from .._analysis.effects import effects
from .._analysis.rank import rank
from .._analysis.sweep import sweep
from .._chains.precision import DTYPES, multiplies_bfloat16
from .._chains.programs import compiled
from .._experiment import Experiment
from .._model import Model, load_model
from .._networks.attention.kernel import Kernel
from .._networks.attention.scoring import Keys, Queries, Scoring
from .._networks.attention.tiling import AttentionKind, Tiling
from .._scores import Scores
from . import specimen
from .float64 import Float64Model, attend
from .specimen import Task

_SHORT = Task.random(n_prompts=6, length=24)
# Past 512 tokens, every device computes attention in tiles, or with the fused kernel.
_LONG = Task.random(n_prompts=2, length=520)

_HEADS = tuple(f"{layer}.{head}" for layer in range(specimen.N_LAYERS) for head in range(specimen.N_HEADS))
_MLPS = tuple(f"mlp.{layer}" for layer in range(specimen.N_LAYERS))
# There is each kind of sender and of receiver among these.
_EDGES = "embed->v.0.1", "0.1->q.1.2", "0.0->k.2.1", "mlp.0->v.1.3", "1.2->mlp.1", "2.0->out"
# On only two prompts, a head's effects can both nearly cancel, which inflates its share of error. These heads' do not.
_LONG_HEADS = "0.0", "1.3"
_NEW_TOKENS = 12


class Subject:
    """The model that is checked: as a checkpoint, as weights for a function, and in float64."""

    def __init__(self, scratch: Path, published: str = "float32") -> None:
        """Write the checkpoint, with weights of the type `published`, in a new folder under `scratch`."""
        self.folder, self.weights = scratch / published, specimen.random_weights(published)
        self.folder.mkdir()
        specimen.write_checkpoint(self.weights, self.folder)
        self.published_in = cache(partial(Subject, scratch))
        self.exact = Float64Model(self.weights)
        # Many paths, in both dtypes, have the same right answers.
        self.exact_effects = cache(self.exact.effects)
        self.exact_slopes = cache(self.exact.slopes)


@dataclass(frozen=True)
class Setting:
    """Where, and in which dtype, a path runs."""

    subject: Subject
    device: jax.Device
    dtype: str

    def model(self, shard: bool = False) -> Model:
        return load_model(self.subject.folder, dtype=self.dtype, shard=shard)

    def experiment(self, task: Task, ablation: str, parts: str = "head") -> Experiment:
        return self.model().experiment(task.rows, ablation=ablation, parts=parts, devices=[self.device])

    def own_experiment(self) -> Experiment:
        """Patch the model as a JAX function, whose attention has to be found."""
        weights = self.subject.weights
        return Experiment(
            specimen.logit_difference,
            *(weights, _SHORT.prompts, _SHORT.answers),
            ablation="patch",
            counterfactual=(weights, _SHORT.counterfactuals, _SHORT.answers),
            dtype=self.dtype,
            devices=[self.device],
        )

    def errors_of(self, scores: Scores, task: Task, ablation: str, names: tuple[str, ...]) -> np.ndarray:
        """Compare a sweep's baseline, and the effects of `names`, with float64."""
        baseline, exact = self.subject.exact_effects(task, ablation, names)
        found = [scores.baseline_per_example, *_by_name(scores, names)]
        return relative_errors(np.array(found), np.array([baseline, *exact]))


def relative_errors(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Return each row's mean error, as a share of its mean size. A row with a NaN has an error of NaN."""
    if found.shape != exact.shape:
        raise ValueError(f"the result is shaped {found.shape}, and not {exact.shape}")
    return np.abs(found.astype(np.float64) - exact).mean(-1) / np.abs(exact).mean(-1)


def _by_name(scores: Scores, names: Sequence[str]) -> list[np.ndarray]:
    """Pick each name's effects on the prompts, from a map of heads or a list of edges."""
    if scores.per_example.ndim == 2:
        return [scores.per_example[scores.labels.index(name)] for name in names]
    assert scores.layout is not None
    return [scores.per_example[scores.layout.index(name)] for name in names]


def _swept(setting: Setting, task: Task, ablation: str, parts: str, names: tuple[str, ...]) -> np.ndarray:
    scores = sweep(setting.experiment(task, ablation, parts), only=names)
    return setting.errors_of(scores, task, ablation, names)


def _with_weights_in(setting: Setting, published: str) -> np.ndarray:
    """Patch the heads of a checkpoint of 16 bits, which is held as it is and has products of its own."""
    return _swept(replace(setting, subject=setting.subject.published_in(published)), _SHORT, "patch", "head", _HEADS)


def _on_all_devices(setting: Setting, shard: bool) -> np.ndarray:
    scores = sweep(setting.model(shard).experiment(_SHORT.rows, ablation="patch"))
    return setting.errors_of(scores, _SHORT, "patch", _HEADS)


def _gradients(setting: Setting) -> np.ndarray:
    """Check the estimates of `rank`. It measures its one candidate, and gives minus the gradient for the others."""
    scores = rank(setting.experiment(_SHORT, "patch"), top=1, candidates=1)
    estimated = ~scores.exact.ravel()
    slopes = setting.subject.exact_slopes(_SHORT, "patch", _HEADS)
    return relative_errors(np.array(_by_name(scores, _HEADS))[estimated], -slopes[estimated])


def _generation(setting: Setting) -> np.ndarray:
    """Write greedily under several sets of gates, and have float64 read each text.

    Rounding may settle a near tie the other way, after which two right texts would differ throughout. So a token's
    error is how far its logit falls short of the largest, in standard deviations of the logits.
    """
    model, sets_off = setting.model(), [[], ["0.1"], ["1.0", "2.3"]]
    prompts = _SHORT.prompts[:, :12]
    gates = np.stack([model.layout.gates(off=off) for off in sets_off])
    written = model.generate([" ".join(map(str, prompt)) for prompt in prompts], gates, _NEW_TOKENS)
    errors = []
    for off, texts in zip(sets_off, written, strict=True):
        new = np.array([text.split() for text in texts], int).reshape(len(prompts), _NEW_TOKENS)
        logits, _ = setting.subject.exact.forward(np.hstack([prompts, new[:, :-1]]), dict.fromkeys(off, 0.0))
        logits = logits[:, -_NEW_TOKENS:]
        chosen = np.take_along_axis(logits, new[..., None], axis=-1)[..., 0]
        errors.append((logits.max(-1) - chosen) / logits.std(-1))
    return np.ravel(errors)


def runs_the_kernel(device: jax.Device) -> bool:
    """Say whether the fused kernel is compiled for a device. On any other, the check has Pallas interpret it."""
    return device.platform == "gpu" and multiplies_bfloat16(device)


def _fused_kernel(setting: Setting) -> np.ndarray:
    """Call the kernel itself, with a window and a soft cap, on two prompts side by side.

    A sweep would not do: where the kernel fails its own trial, a sweep quietly goes on in plain JAX.
    """
    lengths, window, cap, dim = (230, 90), 150, 5.0, 64
    scoring = Scoring(dim**-0.5, cap, window)
    kernel: Kernel | None = Kernel(64, 64, interpret=True)
    if runs_the_kernel(setting.device):
        kernel = Tiling.fastest(setting.device, [AttentionKind.of(scoring, dim)], sum(lengths)).kernel
    if kernel is None:
        raise RuntimeError("the kernel failed its trial on this GPU, so long prompts use slower plain JAX")

    mark = np.arange(1, sum(lengths) + 1, dtype=np.int32)
    depth = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    past_end = np.repeat(np.cumsum(lengths) + 1, lengths).astype(np.int32)
    draw = np.random.default_rng(1).standard_normal
    q, k, v = (draw((len(mark), *heads, dim), np.float32) for heads in ((2, 2), (2,), (2,)))
    found = compiled(kernel)(q, k, v, Queries(mark, depth), Keys(mark, past_end, depth), scoring)

    distance = mark[:, None] - mark
    visible = (past_end[:, None] == past_end) & (distance >= 0) & (distance < window)
    wide_q, wide_k, wide_v = (np.moveaxis(x, 0, -2).astype(np.float64) for x in (q, k[:, :, None], v[:, :, None]))
    exact = np.moveaxis(attend(wide_q, wide_k, wide_v, visible, cap), -2, 0)
    return relative_errors(np.asarray(found), exact).ravel()


def _own_sweep(setting: Setting) -> np.ndarray:
    return setting.errors_of(sweep(setting.own_experiment()), _SHORT, "patch", _HEADS)


def _own_effects(setting: Setting) -> np.ndarray:
    found = np.asarray(effects(setting.own_experiment()))
    _, exact = setting.subject.exact_effects(_SHORT, "patch", _HEADS)
    return relative_errors(found.reshape(len(_HEADS), -1), exact)


@dataclass(frozen=True)
class CheckedPath:
    """One row of the check's table. It runs in each dtype that has a limit, if there are enough devices."""

    name: str
    errors: Callable[[Setting], np.ndarray]
    limits: dict[str, float]
    """The largest error that is allowed, in each dtype."""
    least_devices: int = 1


def _sweep_of(task: Task, ablation: str, parts: str, names: tuple[str, ...]) -> Callable[[Setting], np.ndarray]:
    return partial(_swept, task=task, ablation=ablation, parts=parts, names=names)


# With the arithmetic of tensor cores, the largest errors of effects are at most a third of these limits, and other
# devices are at least as close. Rounding whole activations to bfloat16 puts a patched head 30% off.
_OF_EFFECTS = {"float32": 2e-3, "bfloat16": 0.03}
_OF_EDGES = {"float32": 5e-3, "bfloat16": 0.03}

# The kernel is the same in both dtypes.
KERNEL = CheckedPath("fused attention kernel", _fused_kernel, {"float32": 1e-4})
PATHS = (
    CheckedPath("heads, patched", _sweep_of(_SHORT, "patch", "head", _HEADS), _OF_EFFECTS),
    CheckedPath("heads and MLPs, zeroed", _sweep_of(_SHORT, "zero", "head,mlp", _HEADS + _MLPS), _OF_EFFECTS),
    CheckedPath("bfloat16 checkpoint", partial(_with_weights_in, published="bfloat16"), _OF_EFFECTS),
    CheckedPath("float16 checkpoint", partial(_with_weights_in, published="float16"), _OF_EFFECTS),
    CheckedPath("edges, patched", _sweep_of(_SHORT, "patch", "edge", _EDGES), _OF_EDGES),
    CheckedPath("long prompts", _sweep_of(_LONG, "zero", "head", _LONG_HEADS), _OF_EFFECTS),
    KERNEL,
    CheckedPath("gradients", _gradients, _OF_EFFECTS),
    CheckedPath("generation", _generation, dict.fromkeys(DTYPES, 1e-3)),
    CheckedPath("own model, sweep", _own_sweep, _OF_EFFECTS),
    CheckedPath("own model, effects", _own_effects, _OF_EFFECTS),
    CheckedPath("all devices", partial(_on_all_devices, shard=False), _OF_EFFECTS, least_devices=2),
    CheckedPath("sharded weights", partial(_on_all_devices, shard=True), _OF_EFFECTS, least_devices=2),
)
