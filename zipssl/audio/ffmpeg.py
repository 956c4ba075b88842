"""Decode, through ffmpeg, the audio that libsndfile cannot read."""

import re
import shutil
import subprocess
from pathlib import Path

from zipssl.errors import AudioError

# ffmpeg exits with 0 after these. Its -xerror would also refuse sound files that were written to a pipe.
_LOST_AUDIO = re.compile("partial file|ended prematurely|Error (while decoding|submitting packet)|Decoding error")


def decode_to_wav(source: Path, target: Path) -> None:
    """Write the first audio stream of `source` as a float WAV file of the same rate and channels."""
    program = shutil.which("ffmpeg")
    if program is None:
        raise AudioError(
            f"{source} is damaged, or is not WAV, FLAC, MP3, Ogg, Opus or uncompressed SPHERE audio.",
            "Replace the file, or install ffmpeg, which reads other formats.",
        )
    # A playlist or a file name must not be able to make ffmpeg open anything but local files.
    reading = ["-protocol_whitelist", "file", "-i", f"file:{source}", "-map", "0:a:0"]
    writing = ["-c:a", "pcm_f32le", "-rf64", "auto", "-f", "wav", "-y", f"file:{target}"]
    done = subprocess.run([program, "-nostdin", "-v", "error", *reading, *writing], capture_output=True, check=False)
    errors = done.stderr.decode(errors="replace").strip().splitlines()
    losses = list(filter(_LOST_AUDIO.search, errors))
    if done.returncode or losses:
        complaint = losses or errors or [f"exit status {done.returncode}"]
        raise AudioError(
            f"{source} is not readable audio (ffmpeg: {complaint[-1].removeprefix(f'file:{source}: ')}).",
            "Replace or remove the file.",
        )
