"""Shortens the pauses in log-mel frames, and limits their dynamic range.

A pause is quiet and has a constant spectrum. Being quiet is not sufficient: speech can be far below
another voice, a bang or a hum. All levels are natural logs of power, so 1 is 4.3 dB.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

Frames = Float[np.ndarray, "frames mels"]
FrameMask = Bool[np.ndarray, "frames"]

MIN_POWER = 1e-20  # The power that is assigned to digital silence.
DYNAMIC_RANGE = 14  # 61 dB, from the peak to the floor.
MARGIN_FRAMES = 8  # The frames that are kept on each side of a sound.

_MIN_DYNAMIC_RANGE = 3.5  # 15 dB, from the peak of a quiet sound to its floor.
_OVERLAPPING_FRAMES = 2  # The frames on each side that share samples with a frame.
_NOISE_QUANTILE = 0.1
# A frame is loud if it is 6 dB above the noise, or within 15 dB of the peak.
_MIN_LOUD_SNR = 1.4
_MAX_LOUD_DROP = 3.5
# Speech is clear if 12 frames have 3 bands 30 dB above the noise. A breath or a click does not.
_MIN_CLEAR_SNR = 6.9
_MIN_CLEAR_FRAMES = 12
_MIN_CLEAR_BANDS = 3
# Averaged over 8 frames and in 8 groups of bands, stationary noise varies by less than 6 dB.
_SMOOTHING_FRAMES = 8
_BAND_GROUP_COUNT = 8
_MIN_TRANSIENT_SNR = 1.4


class FrameSelection(NamedTuple):
    """The frames of a recording, and which of them the model reads.

    Attributes:
        floored: All frames, with values below the floor raised to it.
        is_kept: The frames within `MARGIN_FRAMES` of any sound.
        is_reference: The frames to normalize by. Quiet sounds are left out unless they are the
            majority, so that a breath does not shift the features of the speech.
    """

    floored: Frames
    is_kept: FrameMask
    is_reference: FrameMask


def shorten_pauses(frames: Frames) -> FrameSelection:
    """Returns the frames with a floor, and which of them are not part of a pause."""
    snr = _compute_snr(frames)
    is_clear = (snr > _MIN_CLEAR_SNR).sum(axis=1) >= _MIN_CLEAR_BANDS
    varying_bands = frames
    if is_clear.sum() >= _MIN_CLEAR_FRAMES:
        # The bands of a loud hum must not raise the floor above this speech.
        varying_bands = frames[:, snr.max(axis=0) >= _MIN_LOUD_SNR]
    floored, is_loud = _find_loud_frames(frames, varying_bands, np.ones(len(frames), bool))

    # Beside a bang or a nearer voice, clear speech can be as quiet as a pause. Use its peak then.
    is_faint_speech = is_clear & ~is_loud
    if is_faint_speech.sum() >= _MIN_CLEAR_FRAMES:
        floored, is_loud = _find_loud_frames(frames, varying_bands, is_faint_speech)

    # A long quiet run has its own background. A short one may lie wholly inside a word.
    is_transient = find_transients(frames)
    is_kept = is_loud.copy()
    for quiet_run in _find_runs(~is_loud):
        quiet_frames = frames[quiet_run]
        is_audible = _dilate_mask(is_transient[quiet_run] | find_transients(quiet_frames))
        if not is_audible.any():
            continue
        is_kept[quiet_run] = is_audible
        # The sound may lie below the floor, which would erase it.
        is_above_noise = _compute_snr(quiet_frames) > _MIN_LOUD_SNR
        peak = quiet_frames[is_above_noise].max() if is_above_noise.any() else quiet_frames.max()
        floor = min(floored[quiet_run].min(), peak - _MIN_DYNAMIC_RANGE)
        floored[quiet_run] = np.maximum(quiet_frames, floor)

    is_reference = is_loud if 2 * is_loud.sum() > is_kept.sum() else is_kept
    return FrameSelection(floored, is_kept, is_reference)


def find_transients(frames: Frames) -> FrameMask:
    """Returns where some bands rise above their own background, whatever the absolute level.

    Digital silence is not background: the onset of a noise after it would count as a transient.
    """
    is_transient = np.zeros(len(frames), bool)
    is_signal = ~_dilate_mask(~_has_signal(frames), radius=_OVERLAPPING_FRAMES)
    if is_signal.sum() <= _SMOOTHING_FRAMES:
        return is_transient
    windows = np.lib.stride_tricks.sliding_window_view(frames[is_signal], _SMOOTHING_FRAMES, axis=0)
    group_count = min(_BAND_GROUP_COUNT, frames.shape[1])
    band_groups = np.array_split(windows.mean(axis=-1), group_count, axis=1)
    levels = np.stack([group.mean(axis=1) for group in band_groups], axis=1)
    snr = levels - np.quantile(levels, _NOISE_QUANTILE, axis=0)
    padding = (_SMOOTHING_FRAMES // 2, (_SMOOTHING_FRAMES - 1) // 2)
    is_transient[is_signal] = np.pad(snr.max(axis=1) > _MIN_TRANSIENT_SNR, padding, mode="edge")
    return is_transient


def _has_signal(frames: Frames) -> FrameMask:
    """Returns which frames are not digital silence."""
    return np.asarray(frames.max(axis=1) > np.log(MIN_POWER))


def _compute_snr(frames: Frames) -> Frames:
    """Returns the level above each band's noise, which is measured outside digital silence."""
    signal_frames = frames[_has_signal(frames)]
    if not len(signal_frames):
        signal_frames = frames
    return np.asarray(frames - np.quantile(signal_frames, _NOISE_QUANTILE, axis=0))


def _find_loud_frames(
    frames: Frames, varying_bands: Frames, is_speech: FrameMask
) -> tuple[Frames, FrameMask]:
    """Returns the floored frames, and which are well above the noise or near the peak.

    Args:
        frames: The log-mel frames.
        varying_bands: The bands of `frames` whose peak sets the floor.
        is_speech: The frames in which the peak is measured.
    """
    # Without a floor, digital silence would lie far below the noise of any room.
    floored = np.maximum(frames, varying_bands[is_speech].max() - DYNAMIC_RANGE)
    levels = np.logaddexp.reduce(floored, axis=1)
    noise_level = np.quantile(levels, _NOISE_QUANTILE)
    threshold = min(noise_level + _MIN_LOUD_SNR, levels[is_speech].max() - _MAX_LOUD_DROP)
    return floored, _dilate_mask(levels >= threshold)


def _dilate_mask(mask: FrameMask, radius: int = MARGIN_FRAMES) -> FrameMask:
    return np.asarray(np.convolve(mask, np.ones(2 * radius + 1))[radius:-radius] > 0)


def _find_runs(mask: FrameMask) -> list[slice]:
    """Returns the slice of each run of consecutive True values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
