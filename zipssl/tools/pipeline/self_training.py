"""Rounds in which the best recogniser so far labels the untranscribed audio for a new one."""

import hashlib
import io
import os
from typing import Literal

from zipssl.messages import say, warn
from zipssl.tools.pipeline.recognisers import Recogniser, Recognisers, label
from zipssl.tools.pipeline.settings import optional, split, take_flags
from zipssl.tools.stages import StageResult

Stop = Literal["rounds", "no_gain", "no_errors", "collapsed", "nothing_kept"]
STOPS: dict[Stop, str] = {
    "rounds": "it has done every round",
    "no_gain": "dev has stopped improving",
    "no_errors": "dev has no errors left",
    "collapsed": "a model writes far less than is said",
    "nothing_kept": "the filters kept no cut",
}
_COLLAPSE_REMEDY = "It labels greedily, without any language model; train it for longer, or on more transcripts"
_LEAST_GAIN = 0.01  # of the errors


def self_train(recognisers: Recognisers, first: Recogniser) -> tuple[Recogniser, StageResult]:
    """The best on dev, which may be `first`, and an account of the rounds."""
    models, stop = [first], _why_stop([first])
    for number in range(1, recognisers.corpus.self_training_rounds + 1):
        if stop != "rounds":
            break
        say(f"\n== self-training, round {number}")
        teacher = models[-1]
        # Greedy: a student learns a language model's guesses, and then gains little from searching with that model.
        search = optional("--head", take_flags(teacher.search, "--head")[0].head)
        asked = [teacher.checkpoint, *search, *split(recognisers.settings.pseudolabel_flags)]
        name = f"-self-{number}-{_digest(asked)}"
        labels = label(recognisers.settings, name, teacher.checkpoint, *search)
        if labels["collapsed"] or not labels["kept"]["cuts"]:
            stop = "collapsed" if labels["collapsed"] else "nothing_kept"
        else:
            models.append(recognisers.student(teacher, name, labels))
            stop = _why_stop(models)
    if stop == "collapsed":
        warn(f"self-training stops, as {STOPS[stop]}: {models[-1].checkpoint}. {_COLLAPSE_REMEDY}")
    else:
        say(f"self-training stops, as {STOPS[stop]}")
    sound = [number for number, model in enumerate(models) if not (number and model.is_collapsed)]
    best = min(sound, key=lambda number: models[number].dev_errors)
    return models[best], {"rounds": list(map(_summary, models)), "best_round": best, "stopped": stop}


def _digest(words: list[str]) -> str:
    """With a file's content for its name. So a teacher that trains on, or gets another search, starts a round anew."""
    digest = hashlib.sha256()
    for word in words:
        with open(word, "rb") if os.path.isfile(word) else io.BytesIO(os.fsencode(word)) as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:6]


def _why_stop(models: list[Recogniser]) -> Stop:
    """Only the number of rounds, if the last model is fit to teach."""
    if models[-1].is_collapsed:
        return "collapsed"
    if len(models) > 1 and models[-1].dev_errors > (1 - _LEAST_GAIN) * models[-2].dev_errors:
        return "no_gain"
    return "rounds" if models[-1].dev_errors else "no_errors"


def _summary(model: Recogniser) -> StageResult:
    rates = {name: model.dev[name] for name in ("wer", "cer")}
    hours = model.labels["kept"]["hours"] if model.labels else 0.0
    return {"checkpoint": model.checkpoint, **rates, "model_labelled_hours": hours}
