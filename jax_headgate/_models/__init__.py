"""Pretrained models: checkpoints, their families, and the chains that run prompts through them."""

from .model import Model, Origin, load_model
from .pruning import prune

__all__ = ["Model", "Origin", "load_model", "prune"]
