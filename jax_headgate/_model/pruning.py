"""`prune`: save a copy of a checkpoint that lacks some heads and neurons."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from .._checkpoints.pruned import check_destination
from .._networks.description import ModelDescription, ModelName
from .._networks.removal import Removal
from .._parts import HeadNames
from .._support.arguments import public
from .._support.files import locked
from .model import Model


@public()
def prune(
    model: Model | ModelName,
    heads: HeadNames,
    folder: ModelName,
    *,
    scales: Mapping[str, float] | None = None,
    full_size: bool = False,
) -> Path:
    """Save a model's checkpoint without some of its heads and neurons.

    The result computes what the model does with their gates at 0, and any others at their `scales`. It is smaller,
    `load_model` opens it, and the other heads and neurons keep their numbers. Weights that you have edited are saved as
    they are now. Tensors keep their stored dtype, unless it would round an edit or a rescaling.

    >>> hg.load_model(hg.prune(CHECKPOINT, "0.1,0.2", "smaller")).layout.layers[0].heads
    (0, 3)

    Args:
        model: a loaded model, a name on the hub, or a folder.
        heads: the heads and neurons to remove, such as `"9.6,neuron.9.1234"`.
        folder: a new or empty folder.
        scales: by name, factors for the outputs of heads and neurons that stay, as from `least_important` with `flops`.
        full_size: zero their rows of the output weights instead, so that `transformers` loads the result.

    Returns:
        The folder.
    """
    # A dict cannot be refused, since `dict(scores.top())` looks just like a dict of factors.
    if isinstance(heads, Mapping):
        warnings.warn(
            "prune removes every head in this dict, and does not read its values: give a list of the names to remove, "
            "and the factors for those that stay in `scales=`",
            stacklevel=3,
        )
    if isinstance(model, Model):
        description, network = model._description, model._network
    else:
        description, network = ModelDescription(model), None
    folder = Path(folder).expanduser()
    check_destination(description.checkpoint, folder, empty=False)
    with locked(folder):
        check_destination(description.checkpoint, folder)
        description.save_without(Removal(description.outline, heads, scales), folder, full_size, network)
    return folder
