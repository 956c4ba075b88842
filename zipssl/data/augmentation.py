"""From a loader's arrays to the encoder's inputs, on the training device: filterbank, pauses, noise and distortion.

Every random number was drawn in the loader, and `zipssl.data.collation` lists the arrays. Nothing here waits for the
device or changes its arguments, and no utterance depends on another.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.audio.fbank import POWER_FLOOR
from zipssl.audio.fbank_torch import exact_products, strip_fbank, strip_samples, with_context
from zipssl.audio.input_spec import InputSpec
from zipssl.audio.rates import NUM_MEL_BINS
from zipssl.data.collation import INT16_STEP, NO_ROW

_FLOOR_NATS = math.log(POWER_FLOOR)
_PAUSE_SPREAD_NATS = 0.5  # how much a band of steady noise varies from frame to frame
_NO_ENERGY_NATS = -1e4


def make_inputs(tensors: Mapping[str, Tensor], spec: InputSpec) -> Tensor:
    """fp32 filterbanks (B, frames, 80) or waveforms (B, samples), zero in padding."""
    is_fbank = spec.takes_fbank
    table = _frames_of(tensors["speech"], spec)
    if "pause_rows" in tensors:
        table = table.index_copy(0, tensors["pause_rows"], _pauses(table, tensors, is_fbank))
    frames, is_padding = table[tensors["speech_rows"]], tensors["speech_rows"][:, :, None] == NO_ROW
    if "noise" in tensors:
        noise = _frames_of(tensors["noise"], spec)[tensors["noise_rows"]]
        mix = _mix_energies if is_fbank else _mix_samples
        is_clean = tensors["noise_rows"][:, :, None] == NO_ROW
        frames = mix(frames, noise, tensors["noise_share"][:, None, None], is_padding, is_clean)
    if "bin_sources" in tensors:
        frames = _jitter(frames, tensors["bin_sources"], tensors["bin_gains"])
    frames.masked_fill_(is_padding, 0.0)
    if "band_mask" in tensors:
        frames = _flatten_bands(frames, tensors["band_mask"], is_padding)
    if is_fbank:
        if spec.extra_fbank_frames:
            return with_context(_unstack(frames), (~is_padding).sum(dim=(1, 2)) * spec.fbank_per_frame, spec)
        return _unstack(frames)
    # The last frame's window reaches a little past its hop.
    return functional.pad(frames.flatten(1), (0, spec.window_samples - spec.hop_samples))


def _frames_of(table: Tensor, spec: InputSpec) -> Tensor:
    if table.dtype == torch.int16:
        table = table * INT16_STEP
    if spec.takes_fbank and table.shape[1] == spec.hop_samples:
        fbank = strip_fbank(table.flatten()[: strip_samples(spec.fbank_per_frame * (len(table) - 1))])
        table = fbank.half().view(-1, spec.frame_width)  # rounded as the cache's are
    return table.float()


def _pauses(table: Tensor, tensors: Mapping[str, Tensor], is_fbank: bool) -> Tensor:
    """Silence: digital, or as loud as the clip's quietest frame, or anything between."""
    rows, loudness, draws = tensors["pause_clip_rows"], tensors["pause_loudness"], tensors["pause_draws"]
    levels = table.sum(dim=1) if is_fbank else table.std(dim=1, correction=0)
    least, index = levels[rows].masked_fill_(rows == NO_ROW, math.inf).min(dim=1, keepdim=True)
    if not is_fbank:
        return draws * (loudness * least)
    above_floor = table[rows.gather(1, index)[:, 0]].sub_(_FLOOR_NATS).add_(draws, alpha=_PAUSE_SPREAD_NATS)
    return above_floor.mul_(loudness).clamp_(min=0).add_(_FLOOR_NATS)


def _mix_energies(speech: Tensor, noise: Tensor, share: Tensor, is_padding: Tensor, is_clean: Tensor) -> Tensor:
    """Filterbanks are mixed as energies, as lhotse does, so both sides can come from the cache."""
    speech_nats, noise_nats = (
        each.masked_fill_(is_empty, _NO_ENERGY_NATS).logsumexp(dim=(1, 2), keepdim=True)
        for each, is_empty in ((speech, is_padding), (noise, is_clean))
    )
    return torch.logaddexp(speech, noise.add_(speech_nats - noise_nats + share.log()))


def _mix_samples(speech: Tensor, noise: Tensor, share: Tensor, is_padding: Tensor, is_clean: Tensor) -> Tensor:
    speech_norm, noise_norm = (
        torch.linalg.vector_norm(each.masked_fill_(is_empty, 0.0), dim=(1, 2), keepdim=True, dtype=torch.float64)
        for each, is_empty in ((speech, is_padding), (noise, is_clean))
    )
    return speech.addcmul_(noise, torch.where(share > 0, share.sqrt() * speech_norm / noise_norm, 0.0).float())


def _jitter(frames: Tensor, sources: Tensor, gains: Tensor) -> Tensor:
    distances = torch.arange(NUM_MEL_BINS, device=frames.device)[:, None] - sources[:, None]
    interpolation = (1 - distances.abs_()).clamp_(min=0).float()
    with exact_products(frames.device):
        return torch.baddbmm(gains[:, None], _unstack(frames), interpolation).view_as(frames)


def _flatten_bands(frames: Tensor, band_mask: Tensor, is_padding: Tensor) -> Tensor:
    """Each masked bin takes its mean over the utterance. `frames` must be zero in padding."""
    is_real = ~is_padding
    stacked = frames.unflatten(2, (frames.shape[2] // NUM_MEL_BINS, NUM_MEL_BINS))
    means = _unstack(frames).sum(dim=1) / (stacked.shape[2] * is_real.sum(dim=1))
    return torch.where(band_mask[:, None, None] & is_real[:, :, None], means[:, None, None], stacked).flatten(2)


def _unstack(frames: Tensor) -> Tensor:
    return frames.unflatten(2, (frames.shape[2] // NUM_MEL_BINS, NUM_MEL_BINS)).flatten(1, 2)
