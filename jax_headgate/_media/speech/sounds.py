"""From a row's sound to the samples of one channel, at the model's rate. soundfile decodes, and SciPy resamples."""

import io
import math
import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MOST_CHANNELS = 8
# Resampling and lossy codecs overshoot 1 a little. Far beyond that, the floats must be an integer's values.
_LOUDEST = 8.0


class Sound(NamedTuple):
    samples: np.ndarray
    """One channel of float32 samples, of which 1 is full scale."""
    rate: int


def is_samples_alone(cell: object) -> bool:
    """Say whether a cell is an array of samples with no rate beside it."""
    return not isinstance(cell, str | os.PathLike | bytes | Mapping) and not _is_pair(cell)


def read_sound(cell: object, rate: int, longest: float) -> np.ndarray:
    """Decode a sound, average its channels, and resample it. An error's message is to follow the sound's name.

    Args:
        cell: a path, a file's bytes, samples, `(samples, rate)`, or a dict of an `array` and its `sampling_rate`.
        rate: the rate of the result, which is also taken for samples that have none beside them.
        longest: the model's window in seconds. A longer sound is refused, since its transcript would not fit a cut.
    """
    sound = _decoded(cell, rate, longest)
    if sound.rate == rate:
        return sound.samples

    from scipy.signal import resample_poly

    return resample_poly(sound.samples, rate, sound.rate).astype(np.float32)


def _decoded(cell: object, usual_rate: int, longest: float) -> Sound:
    if isinstance(cell, Path):
        return _from_file(cell, longest)
    if isinstance(cell, bytes):
        return _from_file(io.BytesIO(cell), longest)
    if isinstance(cell, Mapping):
        if not {"array", "sampling_rate"} <= set(cell):
            raise ValueError("is a dict, and so needs an array and its sampling_rate, or else bytes and a path")
        return _from_samples(cell["array"], cell["sampling_rate"], longest)
    if isinstance(cell, tuple | list) and _is_pair(cell):
        # soundfile and librosa return the samples first, and SciPy returns the rate first.
        rate, samples = cell if isinstance(cell[0], Real) else cell[::-1]
        return _from_samples(samples, rate, longest)
    return _from_samples(cell, usual_rate, longest)


def _is_pair(cell: object) -> bool:
    return isinstance(cell, tuple | list) and len(cell) == 2 and isinstance(cell[0], Real) != isinstance(cell[1], Real)


def _from_file(file: Path | io.BytesIO, longest: float) -> Sound:
    import soundfile

    try:
        with soundfile.SoundFile(file) as opened:
            _check_length(opened.frames, opened.samplerate, longest)
            samples = opened.read(dtype="float32", always_2d=True)
            # The decoder reads what there is of a file that has lost its end, and says so only in its log.
            is_cut_short = _declares_more(opened.extra_info)
    except (soundfile.SoundFileError, TypeError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(
            f"is damaged, or is not in a format that soundfile reads, such as WAV, FLAC, Ogg or MP3 ({cause})"
        ) from None
    if is_cut_short:
        raise ValueError("is cut short: its header declares more sound than the file holds")
    return _checked(samples, opened.samplerate)


def _declares_more(log: str) -> bool:
    """Read libsndfile's log for a line such as `data : 64000 (should be 31956)`."""
    found = re.search(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    # A program that writes to a pipe cannot know the length, and declares about 2 or 4 GB in its place.
    return found is not None and int(found[2]) < int(found[1]) < 2**30


def _from_samples(given: object, rate: object, longest: float) -> Sound:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not float(rate).is_integer() or float(rate) < 1000:
        raise ValueError(f"has the sampling rate {rate!r}, which must be a whole number of hertz, from 1000 up")
    try:
        samples = np.asarray(given)
    except ValueError:
        raise ValueError("has channels that differ in length") from None
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise ValueError("is neither a path nor an array of numbers as (samples,) or (samples, channels)")
    if not samples.size:
        raise ValueError("is empty")
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.shape[0] <= _MOST_CHANNELS < samples.shape[1]:
        samples = samples.T  # PyTorch and librosa put the channels first.
    if samples.shape[1] > _MOST_CHANNELS:
        raise ValueError(f"has the shape {samples.shape}, with too many channels: give samples, and no spectrogram")
    hertz = int(float(rate))
    _check_length(len(samples), hertz, longest)
    return _checked(_full_scale(samples), hertz)


def _full_scale(samples: np.ndarray) -> np.ndarray:
    """Turn integer samples into floats, by the range of their type, as in a WAV file."""
    if samples.dtype.kind == "f":
        return samples
    if samples.dtype.itemsize == 8:
        raise ValueError(
            "has 64-bit integers, which do not show their full scale: give them as int16, as int32, or as "
            "floats from -1 to 1"
        )
    half_of_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
    if samples.dtype.kind == "u":
        return samples / half_of_range - 1  # Silence is in the middle of an unsigned range.
    return samples / half_of_range


def _check_length(n_samples: int, rate: int, longest: float) -> None:
    if n_samples > longest * rate:
        seconds = math.ceil(100 * n_samples / rate) / 100
        raise ValueError(
            f"lasts {seconds:g} s, and the model hears at most {longest:g} s: cut it into rows, each with its "
            "own part of the transcript"
        )


def _checked(samples: np.ndarray, rate: int) -> Sound:
    """Refuse samples that can be no sound, and average the channels of `(samples, channels)`."""
    if not samples.size:
        raise ValueError("is empty")
    if not np.isfinite(samples).all():
        raise ValueError("has samples that are not finite")
    if (peak := float(np.abs(samples).max())) > _LOUDEST:
        raise ValueError(f"has floats of up to {peak:g}, where 1 is full scale: divide those that were int16 by 32768")
    return Sound(samples.mean(axis=1, dtype=np.float64).astype(np.float32), rate)
