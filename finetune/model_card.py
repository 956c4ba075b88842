"""The README.md of a published model. Every value that comes from a user or a file is escaped, and stays text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import yaml

_RECOGNISER_USE = """\
    import zipssl

    print(zipssl.load_recognizer("hf://OWNER/REPO").transcribe("speech.wav"))

`zipssl decode`, `transcribe` and `export` take the same name as `--checkpoint`, and `zipssl finetune` as `--init`."""
_ENCODER_USE = """\
    import zipssl

    features, lengths = zipssl.load_encoder("hf://OWNER/REPO")(waveforms)

`zipssl finetune` and `pretrain` take the same name as `--init`, and `zipssl kmeans` as `--teacher`."""


@dataclass(frozen=True)
class Score:
    test_set: str
    utterances: int
    method: str
    wer: float
    cer: float


@dataclass(frozen=True)
class ModelCard:
    title: str
    is_recogniser: bool
    facts: Mapping[str, str]
    scores: Sequence[Score]
    language: str | None
    license: str | None

    def __str__(self) -> str:
        header = yaml.safe_dump(self._metadata(), allow_unicode=True, sort_keys=False, width=float("inf"))
        parts = [
            f"---\n{header}---",
            f"# {_escaped(self.title)}",
            f"A speech {'recogniser' if self.is_recogniser else 'encoder'} for 16 kHz audio, exported by zipssl.",
            _table(["Property", "Value"], list(self.facts.items())),
            *(["## Scores", self._scores()] if self.is_recogniser else []),
            "## Use",
            "With this repository's name for `OWNER/REPO`, or a local folder for the whole name:",
            _RECOGNISER_USE if self.is_recogniser else _ENCODER_USE,
        ]
        return "\n\n".join(parts) + "\n"

    def _scores(self) -> str:
        if not self.scores:
            return "None were measured."
        rows = [[s.test_set, f"{s.utterances:,}", s.method, f"{s.wer:.2f}", f"{s.cer:.2f}"] for s in self.scores]
        return _table(["Set", "Utterances", "Decoding", "WER %", "CER %"], rows)

    def _metadata(self) -> dict[str, object]:
        """Under the hub's names."""
        task = "automatic-speech-recognition" if self.is_recogniser else "feature-extraction"
        results = [
            {
                "task": {"type": task},
                "dataset": {"type": _one_line(score.test_set), "name": _one_line(score.test_set)},
                "metrics": [
                    {"type": kind, "name": _one_line(f"{kind.upper()}: {score.method}"), "value": round(rate, 2)}
                    for kind, rate in (("wer", score.wer), ("cer", score.cer))
                ],
            }
            for score in self.scores
        ]
        values = {
            "library_name": "zipssl",
            "pipeline_tag": task,
            "language": self.language and re.split("[-_]", self.language)[0].lower(),
            "license": self.license and _one_line(self.license),
            "model-index": results and [{"name": _one_line(self.title), "results": results}],
        }
        return {key: value for key, value in values.items() if value}


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _one_line(text: str) -> str:
    """A line break could end the header or a table's row."""
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _escaped(text: str) -> str:
    """Markdown takes any ASCII punctuation literally after a backslash. Commas and decimal points need none."""
    return re.sub(r"[!-+\-/:-@\[-`{-~]|(?<!\d)\.|\.(?!\d)", r"\\\g<0>", _one_line(text))
