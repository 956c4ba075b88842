"""lhotse's manifest schema, read and written as plain data.

lhotse's own classes are far slower, and some of their source and storage types run commands or unpickle.
"""

from typing import Annotated

import msgspec

from zipssl.audio.io import LENGTH_TOLERANCE_S, AudioInfo
from zipssl.data.cut import CommandRefused, Cut, clean_text, file_stem, hash_text, where
from zipssl.data.json_files import decode
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError

_Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class AudioSource(msgspec.Struct, gc=False):
    type: str
    channels: list[int]
    source: str


class AudioTransform(msgspec.Struct, gc=False):
    name: str


class Recording(msgspec.Struct, omit_defaults=True, gc=False):
    id: str | int
    sources: list[AudioSource]
    sampling_rate: Annotated[int, msgspec.Meta(gt=0, le=10**7)]
    num_samples: Annotated[int, msgspec.Meta(ge=0, le=10**15)]
    duration: _Seconds
    channel_ids: list[int] | None = None
    transforms: list[AudioTransform] | None = None


class CustomFields(msgspec.Struct, omit_defaults=True, gc=False):
    kmeans: str | list[int] | None = None
    split: object = None
    model_labelled: str | None = None


class Supervision(msgspec.Struct, omit_defaults=True, gc=False):
    id: str | int
    recording_id: str | int
    start: _Seconds
    duration: _Seconds
    channel: int | list[int] | None = None
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    custom: CustomFields | None = None

    def lies_inside(self, duration_s: float) -> bool:
        return -LENGTH_TOLERANCE_S <= self.start < self.start + self.duration <= duration_s + LENGTH_TOLERANCE_S


class MixTrack(msgspec.Struct, gc=False):
    cut: "LhotseCut"


class LhotseCut(msgspec.Struct, omit_defaults=True, gc=False):
    """A cut of any of lhotse's types."""

    id: str | int
    start: _Seconds | None = None
    duration: _Seconds | None = None
    channel: int | list[int] | None = None
    supervisions: list[Supervision] | None = None
    recording: Recording | None = None
    custom: CustomFields | None = None
    tracks: list[MixTrack] | None = None
    type: str | None = None


class AugmentedCutError(UserError):
    """The cut is a mixed, padded or perturbed copy of audio, which only lhotse can render."""


_DECODER = msgspec.json.Decoder(LhotseCut, strict=False)


def parse_entry(text: str, file: TextFile, line: int) -> LhotseCut:
    return decode(_DECODER, text, file, line)


def to_cut(entry: LhotseCut, file: TextFile, line: int, allow_commands: bool = False) -> Cut:
    """The audio, transcript and labels of a lhotse cut. Only plain files pass, and commands if they are allowed."""
    recording = entry.recording
    for source in () if allow_commands else _sources(entry):
        if source.type != "file" and (command := _command_of(source)) is not None:
            raise CommandRefused(where(file.path, line), command)
    if recording is None or not recording.sources or recording.transforms:
        _check_is_plain(entry, file, line)
    assert recording is not None
    start_s, duration_s = entry.start, entry.duration
    if start_s is None or duration_s is None or duration_s <= 0 or start_s < 0:
        cause = f"cut {entry.id} has start {start_s} and duration {duration_s}."
        raise file.error(line, cause, "A start must be 0 or more and a duration above 0: correct or remove the cut.")
    channels = channel_list(entry.channel) or recording.sources[0].channels or [0]
    for source in recording.sources:
        if channels[0] in source.channels:
            break
    else:
        raise file.error(line, f"the recording of cut {entry.id} has no channel {channels[0]}.", "Correct the cut.")
    audio, is_command = source.source, False
    if source.type != "file":
        if (command := _command_of(source)) is None:
            cause = f"the audio of cut {entry.id} is of type {source.type!r}, and only files are read."
            raise file.error(line, cause, "Store the audio as local files, for example with CutSet.save_audios.")
        audio, is_command = command, True
    # After lhotse's resampling, the declared rate is not the file's.
    is_declared = not recording.transforms and not is_command
    info = AudioInfo(recording.sampling_rate, recording.num_samples, len(source.channels)) if is_declared else None
    channel = None if channels == source.channels else source.channels.index(channels[0])
    is_partial = channel is not None and len(channels) > 1  # Only the first of its channels is loaded.
    text, speaker, labels = None, None, entry.custom.kmeans if entry.custom else None
    supervisions = entry.supervisions or []
    only = supervisions[0] if len(supervisions) == 1 and not is_partial else None
    if only and only.channel == entry.channel and only.lies_inside(duration_s):
        text, speaker = clean_text(only.text), only.speaker  # The usual case, on a fast path.
    elif supervisions := [
        s for s in supervisions if _overlaps(s, channels[:1] if is_partial else channels, duration_s)
    ]:
        lacks_words = is_partial and any(len(channel_list(each.channel)) != 1 for each in supervisions)
        text = None if lacks_words else _transcript(supervisions, duration_s)
        speaker = supervisions[0].speaker if len({supervision.speaker for supervision in supervisions}) == 1 else None
    if labels is None and len(supervisions) == 1 and supervisions[0].custom:
        labels = supervisions[0].custom.kmeans
    if isinstance(labels, list):
        labels = " ".join(map(str, labels))
    name = None if speaker is None else str(speaker) or None
    cut = Cut(str(entry.id), audio, start_s, duration_s, channel, text, name, info, labels, line, True, is_command)
    cut.language = next((each.language for each in supervisions if each.language), None)
    marks = (each.custom.model_labelled for each in supervisions if each.custom)
    cut.model_labelled = next(filter(None, marks), None)
    return cut


def encode_cut(cut: Cut, file_names_clash: bool = False) -> bytes:
    """One line of a cuts file, for a measured cut."""
    assert cut.info is not None and cut.duration_s is not None
    rate, num_samples, num_channels = cut.info
    channels = list(range(num_channels))
    is_multi = cut.channel is None and num_channels > 1
    channel: int | list[int] = channels if is_multi else cut.channel or 0
    is_whole = cut.start_s == 0 and cut.duration_s == num_samples / rate
    name = cut.id if is_whole else file_stem(cut.audio)
    if file_names_clash and not is_whole:  # lhotse treats recordings with one id as one recording.
        name += f"-{hash_text(cut.audio):016x}"
    sources = [AudioSource("file", channels, cut.audio)]
    recording = Recording(name, sources, rate, num_samples, num_samples / rate, channels)
    supervisions = []
    if cut.text or cut.speaker or cut.language:
        custom = CustomFields(model_labelled=cut.model_labelled) if cut.model_labelled else None
        said = cut.text, cut.speaker, cut.language, custom
        supervisions.append(Supervision(cut.id, name, 0.0, cut.duration_s, channel, *said))
    kind = "MultiCut" if is_multi else "MonoCut"
    entry = LhotseCut(cut.id, cut.start_s, cut.duration_s, channel, supervisions, recording, type=kind)
    return msgspec.json.encode(entry) + b"\n"


def _command_of(source: AudioSource) -> str | None:
    if source.type == "command":
        return source.source
    return source.source.removeprefix("pipe:") if source.type == "url" and source.source.startswith("pipe:") else None


def _sources(entry: LhotseCut) -> list[AudioSource]:
    """Also those of a mixed cut's tracks, at any depth."""
    own = entry.recording.sources if entry.recording else []
    return own + [source for track in entry.tracks or () for source in _sources(track.cut)]


def _check_is_plain(entry: LhotseCut, file: TextFile, line: int) -> None:
    transforms = entry.recording.transforms if entry.recording else None
    changes = [transform.name for transform in transforms or () if transform.name != "Resample"]
    if entry.tracks is not None or entry.type == "PaddingCut" or changes:
        raise AugmentedCutError(
            f"{where(file.path, line)}: cut {entry.id} is augmented audio ({', '.join(changes) or entry.type}).",
            "Use the original cuts, or store the result as files with CutSet.save_audios.",
        )
    if entry.recording is None or not entry.recording.sources:
        cause = f"cut {entry.id} names no recording, and stored features are not read."
        raise file.error(line, cause, "Use cuts that have recordings, or convert the file with manifests.prepare.")


def channel_list(channel: int | list[int] | None) -> list[int]:
    return [channel] if isinstance(channel, int) else channel or []


def _overlaps(supervision: Supervision, channels: list[int], duration_s: float) -> bool:
    own = channel_list(supervision.channel)
    if own and own != channels and not set(own) & set(channels):
        return False
    overlap_s = min(supervision.start + supervision.duration, duration_s) - max(supervision.start, 0.0)
    return overlap_s > LENGTH_TOLERANCE_S or supervision.lies_inside(duration_s)


def _transcript(supervisions: list[Supervision], duration_s: float) -> str | None:
    """The texts in order of time. If one is missing or runs over an edge, the cut's words are not known."""
    supervisions = sorted(supervisions, key=lambda supervision: supervision.start)
    texts = [s.text for s in supervisions if s.text is not None and s.lies_inside(duration_s)]
    return clean_text(" ".join(texts)) if len(texts) == len(supervisions) else None
