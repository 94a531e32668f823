"""Runs any source's chains: one sweep loop, one chunker, one backward pass."""

from .configs import Configs, Dense, Singles, full_gates
from .evaluate import Effects, evaluate
from .experiment import Experiment
from .gradients import Gradients
from .journal import Journal
from .rehearsal import Hollow, rehearse
from .runtime import Options, Runtime, device_memory, show_bytes

__all__ = [
    "Configs",
    "Dense",
    "Effects",
    "Experiment",
    "Gradients",
    "Hollow",
    "Journal",
    "Options",
    "Runtime",
    "Singles",
    "device_memory",
    "evaluate",
    "full_gates",
    "rehearse",
    "show_bytes",
]
