"""The front ends, by the name that `--frontend` and checkpoints use."""

from zipssl.models.frontends.base import Frontend
from zipssl.models.frontends.conv2d import Conv2dFrontend
from zipssl.models.frontends.fbank import FbankFrontend
from zipssl.models.frontends.waveform import WaveformFrontend

FRONTENDS: dict[str, type[Frontend]] = {"fbank": FbankFrontend, "waveform": WaveformFrontend, "conv2d": Conv2dFrontend}
