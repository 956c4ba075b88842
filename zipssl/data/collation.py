"""The arrays that a loader hands to the training device, and how those of several utterances become one batch.

Audio travels unpadded, in a table with a row for each of the front end's frames: its fp16 filterbank frames, or its
samples, which stay int16 if all of them were. An index says which rows make each utterance, so that crops, joins
and pauses move no data.

    speech, noise       (rows, width) the tables
    speech_rows         (B, T) the index
    noise_rows          (B, T) the noise under each frame, or NO_ROW
    noise_share         (B,) its energy over that of the speech; 0 for none
    pause_rows          (P,) blank rows of `speech`, to be filled with silence
    pause_clip_rows     (P, any) the clip whose quietest frame each one imitates
    pause_loudness      (P, 1) from 0, digital silence, to 1, as loud as that frame
    pause_draws         (P, width) standard normal
    bin_sources, bin_gains, band_mask    (B, 80) see `AugmentConfig.distortion`

Where the device computes the filterbank, each excerpt of samples starts with the edge that its first window reaches
back to, and so has a row more than it has frames.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

Arrays = dict[str, np.ndarray]

INT16_STEP = 2.0**-15
NO_ROW = -1  # pads an index
# A table is padded to one row more than a multiple of this, which aligns the device filterbank's matrix products.
TABLE_STEP = 12
_TABLE_OF = {"speech_rows": "speech", "pause_rows": "speech", "pause_clip_rows": "speech", "noise_rows": "noise"}


def collate(parts: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    """Join batches, of one utterance or of many, along the first axis. The second is padded."""
    arrays = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [part[name] for part in parts if name in part]
        if table := _TABLE_OF.get(name):
            starts = accumulate((len(part.get(table, ())) for part in parts), initial=0)
            pieces = [
                np.where(part[name] == NO_ROW, NO_ROW, part[name] + start)
                for part, start in zip(parts, starts, strict=False)
                if name in part
            ]
        elif name in _TABLE_OF.values():
            pieces = to_common_dtype(pieces)
            pieces.append(np.zeros((-sum(map(len, pieces)) % TABLE_STEP + 1, pieces[0].shape[1]), pieces[0].dtype))
        arrays[name] = _concatenate_padded(pieces, NO_ROW if table else 0)
    return arrays


def to_common_dtype(tables: list[np.ndarray]) -> list[np.ndarray]:
    if all(table.dtype == np.int16 for table in tables):
        return tables
    return [table * np.float32(INT16_STEP) if table.dtype == np.int16 else table for table in tables]


def _concatenate_padded(pieces: Sequence[np.ndarray], fill: int) -> np.ndarray:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    joined = np.full((sum(map(len, pieces)), max(piece.shape[1] for piece in pieces)), fill, pieces[0].dtype)
    for piece, stop in zip(pieces, accumulate(map(len, pieces)), strict=True):
        joined[stop - len(piece) : stop, : piece.shape[1]] = piece
    return joined
