"""Rounds of labelling and pretraining."""

from zipssl.messages import say
from zipssl.paths import CHECKPOINTS_NAME, labels_in
from zipssl.tools.pipeline.calls import call
from zipssl.tools.pipeline.corpus import Prepared
from zipssl.tools.pipeline.recognisers import Recognisers
from zipssl.tools.pipeline.settings import PipelineSettings, optional, round_suffix
from zipssl.tools.stages import StageResult


def pretrain(settings: PipelineSettings, corpus: Prepared, model_labelled: StageResult | None) -> StageResult:
    """The result of the last round. Each goes on from the encoder of the one before."""
    folders = {number: settings.out / f"pretrain{round_suffix(number)}" for number in range(1, corpus.rounds + 1)}
    # Once a round has begun, a change to what its labels came from would only make it refuse to resume.
    begun = max((number for number, each in folders.items() if any(each.glob(f"{CHECKPOINTS_NAME}/*.pt"))), default=1)
    if begun > 1:
        say(f"keeping the labels of round {begun} and all that led to them, as its pretraining has begun")
    result: StageResult = {}
    for number in range(begun, corpus.rounds + 1):
        encoder = result.get("checkpoint")
        label_dir = settings.out / f"labels{round_suffix(number)}" if number > 1 else labels_in(settings.manifest_dir)
        if encoder or (number == 1 and not corpus.summary["labels"]):
            teacher = encoder
            if encoder and corpus.clusters_recogniser:
                recogniser = Recognisers(settings, corpus, encoder).first(number - 1, model_labelled)
                teacher = encoder if recogniser.is_collapsed else recogniser.checkpoint
            call("kmeans", *settings.common_words, "--label-dir", label_dir, *settings.kmeans_words(teacher))
        if corpus.rounds > 1:
            say(f"\n== pretraining, round {number} of {corpus.rounds}")
        init = folders[number - 1] / "pretrain.pt" if number > 1 else None
        paths = ["--label-dir", label_dir, "--exp-dir", folders[number], *optional("--init", init)]
        result = call("pretrain", *settings.training_words, *paths, *settings.pretrain_words)
    return result
