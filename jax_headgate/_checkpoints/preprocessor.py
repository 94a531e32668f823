"""Find the settings that say how a checkpoint's images or sounds are prepared."""

from .checkpoint import PREPROCESSOR, PROCESSOR, Checkpoint
from .config import Setting, read_json


def preprocessor_settings(checkpoint: Checkpoint, section: str) -> dict[str, Setting]:
    """Read the settings. `transformers` 5 may keep them in a `section` of its processor's file, which comes first."""
    of_processor = checkpoint.optional(PROCESSOR)
    if of_processor is not None and isinstance(nested := read_json(of_processor).get(section), dict):
        return nested
    path = checkpoint.optional(PREPROCESSOR)
    if path is None:
        raise FileNotFoundError(
            f"{checkpoint.name} has no {PREPROCESSOR}, which says how its inputs are prepared: copy that file from the "
            "model that it was trained from"
        )
    return read_json(path)
