"""What the search adds: `python -m scripts.experiments.decoding LIBRISPEECH_DIR OUT [TRIAL...]`

The recogniser is `plain` of the longer trials. Weights are tuned on three training speakers whose
transcripts it never sees, and scores are on dev/. LIBRISPEECH_DIR also holds lm-text.txt.gz.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from scripts.experiments.corpora import read_speech
from scripts.experiments.longer import FINETUNING, PRETRAINING
from scripts.experiments.runner import Result, StageRunner
from zipssl.asr.scoring import GAP
from zipssl.asr.text import Normalisation
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.text_files import TextFile
from zipssl.files import write_text
from zipssl.tools.pipeline.calls import call_once
from zipssl.tools.stages import StageResult

BEAM = ("--decoding-method", "beam_search")
TRANSDUCER = "--use-transducer 1 --use-ctc 1 --num-updates 800"
LM_SEARCHES = {"ctc": [("words", 4), ("tokens", 32)], "transducer": [("words", 4)]}  # units and beam size
HOT_WORD_SCORES = (0.5, 1.5, 3.0)
MOST_IN_TEXT, FEWEST_LETTERS = 2, 5  # what makes a word rare


@dataclass
class Trials:
    librispeech: Path
    runner: StageRunner

    @cached_property
    def audio(self) -> Path:
        return read_speech(self.librispeech, self.runner.folder / "read-20", 20, tuning=False)

    @cached_property
    def tuning(self) -> Path:
        return read_speech(self.librispeech, self.runner.folder / "tuning-5", 5, tuning=True)

    @cached_property
    def encoder(self) -> Result:
        return self.runner.pretrain(self.audio, self.runner.labels(self.audio), PRETRAINING)

    def model(self, head: str = "ctc") -> Result:
        ctc = self.runner.finetune(self.tuning, self.encoder, FINETUNING)
        return ctc if head == "ctc" else self.runner.finetune(self.tuning, ctc, TRANSDUCER)

    def decode(self, model: Result, name: str, *words: object) -> StageResult:
        out, sets = Path(model["folder"], name), ["--manifest-dir", self.tuning]
        words = (*sets, "--cuts", cuts_path_of(self.audio, "dev"), "--checkpoint", model["checkpoint"], *words)
        return call_once(out, "decode", *words, "--out", out)

    def lm(self, model: Result, units: str) -> list[object]:
        """The flags of a search with it."""
        folder, text = self.runner.folder / f"lm-{units}", self.librispeech / "lm-text.txt.gz"
        words = ["--units", units, "--checkpoint", model["checkpoint"], "--out", folder / "text.lm"]
        return [*BEAM, "--lm", call_once(folder, "lm", text, *words)["lm"]]

    def searches(self, head: str) -> None:
        model = self.model(head)
        _show(f"{head}, greedy", self.decode(model, "greedy"))
        _show(f"{head}, beam", self.decode(model, "beam", *BEAM))
        for units, beam_size in LM_SEARCHES[head]:
            search = [*self.lm(model, units), "--beam-size", beam_size, "--tune-lm", 1]
            _show(f"{head}, {units}, beam of {beam_size}", self.decode(model, f"{units}-{beam_size}", *search))

    def hot_words(self, head: str) -> None:
        model, normalise, dev = self.model(head), Normalisation(), Corpus.of_split(self.audio, "dev")
        rare = rare_words(self.librispeech, (normalise(dev.text(row) or "") for row in range(len(dev))))
        if not (path := self.runner.folder / "hot-words.txt").exists():
            write_text(path, "\n".join(sorted(rare)))
        show_recall(f"{head}, none of {len(rare)} listed", _pairs(self.decode(model, "beam", *BEAM)), rare)
        for score in HOT_WORD_SCORES:
            scores = self.decode(model, f"hot-{score}", *BEAM, "--hotwords-file", path, "--hotwords-score", score)
            show_recall(f"{head}, score {score}", _pairs(scores), rare)


def _show(title: str, scores: StageResult) -> None:
    (low, high), wrong = scores["cer_details"]["interval"], scores["errors_by_confidence"]
    rates = f"WER {scores['wer']:.1f}%, CER {scores['cer']:.1f}% ({low:.1f} to {high:.1f})"
    print(f"{title}: {rates}; wrong words by confidence {wrong}", flush=True)


def _pairs(scores: StageResult) -> list[tuple[str, str]]:
    return [
        pair for _, line in TextFile(Path(scores["results_file"])).lines() for pair in json.loads(line)["alignment"]
    ]


def rare_words(librispeech: Path, references: Iterable[str]) -> set[str]:
    lines = TextFile(librispeech / "lm-text.txt.gz").lines()
    counts = Counter(word for _, line in lines for word in line.lower().split())
    said = {word for text in references for word in text.split()}
    return {word for word in said if counts[word] <= MOST_IN_TEXT and len(word) >= FEWEST_LETTERS}


def show_recall(title: str, pairs: list[tuple[str, str]], listed: set[str]) -> None:
    """The others' errors are their substitutions and deletions, and every insertion."""
    found = [said == heard for said, heard in pairs if said in listed]
    others = [(said, heard) for said, heard in pairs if said not in listed]
    wer = sum(said != heard for said, heard in others) / sum(said != GAP for said, _ in others)
    false = sum(heard in listed and said != heard for said, heard in pairs)
    print(f"{title}: {sum(found)} of {len(found)} found, {false} written wrongly, others' WER {wer:.2%}", flush=True)


def main(librispeech: str, out: str, *names: str) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    trials = Trials(Path(librispeech), StageRunner(Path(out)))
    known = {
        "hot-words": lambda: trials.hot_words("ctc"),
        "searches": lambda: trials.searches("ctc"),
        "transducer-hot-words": lambda: trials.hot_words("transducer"),
        "transducer-searches": lambda: trials.searches("transducer"),
    }
    if unknown := set(names) - set(known):
        sys.exit(f"There is no trial {min(unknown)}. Give some of: {' '.join(known)}")
    for name in names or known:
        known[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
