"""Runs any source's chains: one sweep loop, one chunker, one backward pass. Analyses see only `Runner`."""

from .configs import EVERYWHERE, Configs, Dense, Sparse, full_gates
from .devices import Devices
from .evaluate import Effects
from .gradients import Gradients, Weigh
from .memory import device_memory, show_bytes
from .options import Options
from .rehearsal import Hollow, rehearse
from .runner import Runner

__all__ = [
    "EVERYWHERE",
    "Configs",
    "Dense",
    "Devices",
    "Effects",
    "Gradients",
    "Hollow",
    "Options",
    "Runner",
    "Sparse",
    "Weigh",
    "device_memory",
    "full_gates",
    "rehearse",
    "show_bytes",
]
