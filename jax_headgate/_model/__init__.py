"""The public side of pretrained models.

`model` has `Model` and `load_model`. `experiments` joins a model's weights to a study of some prompts, and `pruning`
saves a smaller checkpoint.
"""

from .experiments import baseline_on, experiment_on
from .model import Model, description_of, load_model
from .pruning import prune

__all__ = ["Model", "baseline_on", "description_of", "experiment_on", "load_model", "prune"]
