"""`zipssl demo`: the whole pipeline, offline, on the bundled synthetic speech."""

from dataclasses import dataclass
from pathlib import Path

from zipssl.command import Command
from zipssl.config import option
from zipssl.messages import say
from zipssl.tools.pipeline.settings import PipelineSettings
from zipssl.tools.run import describe_pipeline, run_pipeline
from zipssl.tools.stages import StageResult

CORPUS = Path(__file__).parent / "demo_corpus"


@dataclass(frozen=True)
class DemoSettings:
    """Train a recogniser on 22 minutes of synthetic speech, a third of it transcribed, and score new sentences."""

    out: Path = option(Path("exp/demo"), "the folder for everything that is made")
    seed: int | None = option(None, "for the labels and both trainings", at_least=0)


def run_demo(settings: DemoSettings) -> StageResult:
    say("The demo's speech is synthetic and has only 30 words, so its error rates say nothing about real speech.")
    pipeline = PipelineSettings(
        source=(CORPUS / "train.tsv",),
        dev=(CORPUS / "dev.tsv",),
        out=settings.out,
        seed=settings.seed,
        rounds=1,  # Fine-tuning then leaves almost no errors on this speech.
        self_training_rounds=0,
        pretrain_flags="--num-updates 300 --batch-duration 30",
        finetune_flags="--num-updates 400 --batch-duration 20",
    )
    return run_pipeline(pipeline)


COMMAND = Command(DemoSettings, run_demo, describe_pipeline)
