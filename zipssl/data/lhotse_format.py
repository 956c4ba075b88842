"""lhotse's manifest schema, read and written as plain data.

lhotse's own classes are far slower, and some of their source and storage types run commands or unpickle.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec
from msgspec.structs import replace

from zipssl.audio.io import LENGTH_TOLERANCE_S, AudioInfo
from zipssl.data.cut import Cut, clean_text, file_stem, hash_text
from zipssl.data.json_files import decode
from zipssl.data.lhotse_sources import (
    RawEntry,
    check_type,
    command_of,
    needs_vetting,
    relocate,
    set_address,
    to_json,
    vet,
    with_range,
)
from zipssl.data.text_files import TextFile
from zipssl.storage.address import is_local_file

_Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class AudioSource(msgspec.Struct, gc=False):
    type: str
    channels: list[int]
    source: str


class AudioTransform(msgspec.Struct, gc=False):
    name: str
    kwargs: dict[str, object] = {}


class Recording(msgspec.Struct, omit_defaults=True, gc=False):
    id: str | int
    sources: list[AudioSource]
    sampling_rate: Annotated[int, msgspec.Meta(gt=0, le=10**7)]
    num_samples: Annotated[int, msgspec.Meta(ge=0, le=10**15)]
    duration: _Seconds
    channel_ids: list[int] | None = None
    transforms: list[AudioTransform] | None = None


class CustomFields(msgspec.Struct, omit_defaults=True, gc=False):
    """Users put anything in `custom`, so no type is enforced."""

    kmeans: object = None
    split: object = None
    model_labelled: object = None
    speaker_group: object = None
    tar_range: object = None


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
    offset: _Seconds = 0.0
    snr: float | None = None
    mute: bool = False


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
    sampling_rate: int | None = None  # of padding
    transforms: list[AudioTransform] | None = None  # of a mix
    type: str | None = None

    @property
    def is_padding(self) -> bool:
        return self.recording is None and self.tracks is None and self.sampling_rate is not None

    def leaves(self, offset_s: float = 0.0, is_noise: bool = False) -> Iterator[tuple["LhotseCut", float, bool]]:
        """Each audible cut of a mix, or else this cut, with its offset and whether it was added at an SNR."""
        if not self.tracks:
            yield self, offset_s, is_noise
        for track in [track for track in self.tracks or () if not track.mute] or self.tracks or ():
            yield from track.cut.leaves(offset_s + track.offset, is_noise or track.snr is not None)

    def said(self) -> list[Supervision]:
        """The supervisions, for a mix those of its tracks. One without words, on added noise, hides no others."""
        if not self.tracks:
            return self.supervisions or []
        return [
            replace(each, start=each.start + offset_s, channel=None)
            for leaf, offset_s, is_noise in self.leaves()
            for each in leaf.supervisions or ()
            if each.text or not is_noise
        ]

    def length_s(self) -> float:
        return round(max(offset_s + (leaf.duration or 0.0) for leaf, offset_s, _ in self.leaves()), 8)

    def is_augmented(self) -> bool:
        """Whether it is a changed copy of audio. Resampling only converts it."""
        transforms = (self.recording and self.recording.transforms) or ()
        return bool(self.tracks) or any(transform.name != "Resample" for transform in transforms)


_DECODER = msgspec.json.Decoder(LhotseCut, strict=False)
_RAW_DECODER = msgspec.json.Decoder(RawEntry)


def parse_entry(text: str, file: TextFile, line: int) -> LhotseCut:
    return decode(_DECODER, text, file, line)


def parse_raw(text: str, file: TextFile, line: int) -> RawEntry:
    return decode(_RAW_DECODER, text, file, line)


def typed(entry: RawEntry) -> LhotseCut:
    return msgspec.convert(entry, LhotseCut, strict=False)


def written_entry(cut: Cut) -> RawEntry:
    assert cut.entry is not None
    try:
        return _RAW_DECODER.decode(cut.entry)
    except msgspec.DecodeError:  # It holds NaN.
        return dict(json.loads(cut.entry, parse_constant=lambda _: None))


def entry_of(cut: Cut) -> RawEntry:
    """The cut's lhotse entry, with the id and the times that the cut has now."""
    entry = written_entry(cut)
    return entry | {"id": cut.id} | ({"start": cut.start_s, "duration": cut.duration_s} if "start" in entry else {})


def on_channels(channel: int | list[int]) -> RawEntry:
    """The fields of a cut of these channels."""
    channel = channel[0] if isinstance(channel, list) and len(channel) == 1 else channel
    return {"channel": channel, "type": "MultiCut" if isinstance(channel, list) else "MonoCut"}


def move_audio(cut: Cut, locate: Callable[[str], str]) -> None:
    """Change the address of each of the cut's files. An entry with only one is corrected when it is written."""
    if cut.entry and (cut.is_rendered or cut.entry.count('"source"') > 1):
        cut.entry = to_json(relocate(written_entry(cut), locate))
    if cut.is_rendered:
        parts = plain_parts(cut)
        cut.audio, cut.inputs = parts[0].audio if parts else "", tuple(p.audio for p in parts if not p.is_command)
    elif not cut.is_command:
        cut.audio = locate(cut.audio)


def to_cut(entry: LhotseCut, text: str, file: TextFile, line: int, allow_commands: bool = False) -> Cut:
    """The audio, transcript and labels of a lhotse cut, whose JSON is `text`."""
    recording = entry.recording
    is_simple = recording is not None and not (recording.transforms or entry.tracks)
    if not is_simple or needs_vetting(text):
        vet(parse_raw(text, file, line), file, line, allow_commands)
    if is_simple:
        _check_leaf(entry, file, line)
        first, (cut, *others) = entry, spans_of(entry)
        if others:
            vet(parse_raw(text, file, line), file, line, allow_commands)
    else:
        leaves = [leaf for leaf, _, _ in entry.leaves()]
        for leaf in leaves:
            _check_leaf(leaf, file, line)
        first = next((leaf for leaf in leaves if not leaf.is_padding), entry)
        cut, *others = spans_of(entry) or [Cut("", "")]
    if others or not is_simple:
        duration_s = entry.length_s() if entry.tracks else entry.duration
        cut = Cut(str(entry.id), cut.audio, entry.start or 0.0, duration_s, is_rendered=True)
    cut.line, cut.entry = line, text
    _add_supervisions(cut, entry)
    if first.custom and isinstance(first.custom.speaker_group, str):
        cut.speaker_group = first.custom.speaker_group
    return cut


def spans_of(entry: LhotseCut) -> list[Cut]:
    """The plain cuts that the entry is made of, in their files' own time, the main one first."""
    if entry.tracks:
        return [span for leaf, _, _ in entry.leaves() for span in spans_of(leaf)]
    if (recording := entry.recording) is None:
        return []
    factors = (each.kwargs.get("factor") for each in recording.transforms or () if each.name in ("Speed", "Tempo"))
    speed = math.prod(factor for factor in factors if isinstance(factor, int | float))
    start_s, duration_s = (entry.start or 0.0) * speed, (entry.duration or 0.0) * speed
    channels, spans = _channels_of(entry), []
    for source in recording.sources:
        command = None if source.type == "file" else command_of(msgspec.to_builtins(source))
        audio = with_range(source.source, entry.custom and entry.custom.tar_range) if command is None else command
        # After a transform, the declared rate and length are not the file's.
        is_declared = not recording.transforms and command is None
        info = AudioInfo(recording.sampling_rate, recording.num_samples, len(source.channels)) if is_declared else None
        places = [place for place, channel in enumerate(source.channels) if channel in channels]
        for place in [None] if places and len(places) == len(source.channels) else places:
            span = Cut(str(entry.id), audio, start_s, duration_s, place, info=info, is_command=command is not None)
            spans.append(span)
    return spans


def plain_parts(cut: Cut) -> list[Cut]:
    return spans_of(typed(entry_of(cut))) if cut.is_rendered else [cut]


def overlapping(entry: LhotseCut, duration_s: float) -> list[Supervision]:
    return [each for each in entry.said() if _overlaps(each, _channels_of(entry), duration_s)]


def plain_entry(cut: Cut, file_names_clash: bool = False) -> LhotseCut:
    """The entry of a measured plain cut, from nothing but the cut. Its source is the bare address."""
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
    custom = CustomFields(speaker_group=cut.speaker_group) if cut.speaker_group else None
    kind = "MultiCut" if is_multi else "MonoCut"
    return LhotseCut(cut.id, cut.start_s, cut.duration_s, channel, supervisions, recording, custom, type=kind)


def encode_cut(cut: Cut, file_names_clash: bool = False) -> bytes:
    """`plain_entry` as a line of a cuts file."""
    entry = plain_entry(cut, file_names_clash)
    if is_local_file(cut.audio):
        return msgspec.json.encode(entry) + b"\n"
    raw = msgspec.to_builtins(entry)
    set_address(raw, raw["recording"]["sources"][0], cut.audio)
    return msgspec.json.encode(raw) + b"\n"


def _check_leaf(entry: LhotseCut, file: TextFile, line: int) -> None:
    start_s, duration_s = 0.0 if entry.is_padding else entry.start, entry.duration
    if not entry.is_padding and (entry.recording is None or not entry.recording.sources):
        cause = f"cut {entry.id} names no recording, and stored features are not read."
        raise file.error(line, cause, "Use cuts that have recordings, or convert the file with manifests.prepare.")
    if start_s is None or duration_s is None or duration_s <= 0 or start_s < 0:
        cause = f"cut {entry.id} has start {start_s} and duration {duration_s}."
        raise file.error(line, cause, "A start must be 0 or more and a duration above 0: correct or remove the cut.")
    missing = set(_channels_of(entry))
    if entry.recording and entry.recording.transforms:  # A room's response can make several channels of one.
        missing.difference_update(entry.recording.channel_ids or ())
    for source in entry.recording.sources if entry.recording else ():
        check_type(source.type, file, line)
        missing.difference_update(source.channels)
    if missing:
        raise file.error(line, f"the recording of cut {entry.id} has no channel {min(missing)}.", "Correct the cut.")


def _channels_of(entry: LhotseCut) -> list[int]:
    if entry.recording is None or entry.tracks:
        return []
    return channel_list(entry.channel) or entry.recording.sources[0].channels or [0]


def _add_supervisions(cut: Cut, entry: LhotseCut) -> None:
    assert cut.duration_s is not None
    said, speaker = entry.said(), None
    if len(said) == 1 and said[0].channel == entry.channel and said[0].lies_inside(cut.duration_s):
        cut.text, speaker = clean_text(said[0].text), said[0].speaker  # The usual case, on a fast path.
    elif said := overlapping(entry, cut.duration_s):
        cut.text = _transcript(said, cut.duration_s)
        speaker = said[0].speaker if len({each.speaker for each in said}) == 1 else None
    cut.speaker = None if speaker is None else str(speaker) or None
    labels = entry.custom.kmeans if entry.custom else None
    for each in said:
        cut.language = cut.language or each.language
        if each.custom and each.custom.model_labelled:
            cut.model_labelled = str(each.custom.model_labelled)
        if each.custom and labels is None and len(said) == 1 and not entry.tracks:
            labels = each.custom.kmeans
    cut.labels = " ".join(map(str, labels)) if isinstance(labels, list) else labels if isinstance(labels, str) else None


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
