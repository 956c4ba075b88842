"""Both encoders with both optimisers: `python -m scripts.experiments.encoders LIBRISPEECH_DIR OUT SECONDS [NAME...]`

Each pretraining of `tiny` gets SECONDS of processor time for its updates. Rates are chosen on one seed, by the
validation loss, and the best is repeated with another. Fine-tuning keeps the optimiser and the rate, has one transcript
in five, and is scored on training speakers whose text it never sees. NAMEs pick encoders or optimisers.
"""

import math
import statistics
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from scripts.experiments.corpora import read_speech
from scripts.experiments.runner import PLAIN_TINY, Result, StageRunner, rate_with_interval
from zipssl.tools.diagnose.data import load_probe_data
from zipssl.tools.diagnose.loading import InspectedModel
from zipssl.tools.diagnose.stats import ForwardBackward, TensorStats
from zipssl.train.checkpointing import ExpDir

ENCODERS = ("zipformer", "zapformer")
OPTIMIZERS = ("scaled-adam", "rubik")
FIRST_RATE = 0.1
SEEDS = (42, 2)
_FINETUNE_SHARE, _STRESS_SHARE = 0.8, 1 / 3  # of the updates of pretraining
_TIME_TOLERANCE = 0.1
_TIMED_UPDATES = (5, 45)
_LEARNT_BELOW = 0.9 * math.log(500)  # of the loss of a uniform guess
_STRESS_FACTOR = 4  # between the rates that are tried above the best
# Growth follows the count of updates, so the long run has many cheap ones: this many for each of SECONDS.
_LONG_UPDATES_PER_S, _LONG_SNAPSHOTS = 30, 4
_NARROW = "--encoder-dim 32 --feedforward-dim 96"
_PROBE_S = 20


@dataclass
class Cell:
    librispeech: Path
    runner: StageRunner
    seconds: float
    encoder: str
    optimizer: str

    @cached_property
    def sweep(self) -> dict[float, Result]:
        """Rates a factor of two apart: at least three, and as many as it takes for the best to lie between two."""
        updates = self._updates_in_time(self._pretrain(f"--num-updates {_TIMED_UPDATES[1]}"))
        results: dict[float, Result] = {}
        best = FIRST_RATE
        while untried := [rate for rate in (best, best * 2, best / 2) if rate not in results]:
            results[untried[0]] = self.pretrained(untried[0], SEEDS[0], updates)
            best = min(results, key=lambda rate: _loss(results[rate]))
        return dict(sorted(results.items()))

    @property
    def best_rate(self) -> float:
        return min(self.sweep, key=lambda rate: _loss(self.sweep[rate]))

    @property
    def updates(self) -> int:
        """The sweep's count came from two short runs. Its own times correct that, if it is far off."""
        swept, timed = (
            self.sweep[FIRST_RATE]["updates"],
            statistics.median(map(self._updates_in_time, self.sweep.values())),
        )
        return swept if math.isclose(swept, timed, rel_tol=_TIME_TOLERANCE) else round(timed)

    def pretrained(self, rate: float, seed: int, updates: int) -> Result:
        return self._pretrain(f"--base-lr {rate:g} --seed {seed} --num-updates {updates}")

    def finetuned(self, encoder: Result, seed: int) -> Result:
        flags = f"--optimizer {self.optimizer} --base-lr {self.best_rate:g} --seed {seed}"
        updates = round(self.updates * _FINETUNE_SHARE)
        return self.runner.finetune(self._cuts(tuning=True), encoder, f"{flags} --num-updates {updates}")

    def stressed(self) -> dict[float, Result]:
        """Shorter runs at ever higher rates, up to the first that is rolled back or learns nothing."""
        results: dict[float, Result] = {}
        rate = self.best_rate
        while not results or _loss(results[rate]) < _LEARNT_BELOW:
            rate *= _STRESS_FACTOR
            results[rate] = self.pretrained(rate, SEEDS[0], round(self.updates * _STRESS_SHARE))
        return results

    def long_run(self) -> Result:
        interval = round(self.seconds * _LONG_UPDATES_PER_S / _LONG_SNAPSHOTS)
        return self._pretrain(
            f"--base-lr {self.best_rate:g} {_NARROW} --batch-duration 10 --save-every-n {interval} "
            f"--num-updates {interval * _LONG_SNAPSHOTS} --keep-last-k {_LONG_SNAPSHOTS + 1}"
        )

    def warm_up(self) -> None:
        """Fill the feature cache, at every speed, so that no run that is timed has to."""
        cheap = "--batch-duration 400 --num-epochs"
        self.runner.finetune(self._cuts(tuning=True), self._pretrain(f"{_NARROW} {cheap} 1"), f"{cheap} 8")

    def _cuts(self, tuning: bool) -> Path:
        name, every = ("tuning-5", 5) if tuning else ("read-20", 20)
        return read_speech(self.librispeech, self.runner.folder / name, every, tuning)

    def _pretrain(self, flags: str) -> Result:
        audio, flags = self._cuts(tuning=False), f"--encoder {self.encoder} --optimizer {self.optimizer} {flags}"
        return self.runner.pretrain(audio, self.runner.labels(audio), f"{PLAIN_TINY} {flags}")

    def _updates_in_time(self, many: Result) -> int:
        """The difference from a short run leaves out starting, validating and saving."""
        few = self._pretrain(f"--num-updates {_TIMED_UPDATES[0]}")
        return round(self.seconds / 60 * (many["updates"] - few["updates"]) / (many["minutes"] - few["minutes"]))


def _loss(result: Result) -> float:
    return math.inf if result["rollbacks"] else result["valid_loss"]


def _growth(result: Result) -> str:
    """At each checkpoint, the largest rms of any of the encoder's matrices, and of any of its modules' outputs."""
    exp_dir, lines = ExpDir(Path(result["folder"]), "pretrain"), []
    for update in exp_dir.saved_updates():
        inspected = InspectedModel(exp_dir.checkpoint_path(update))
        outputs = ForwardBackward(inspected.model, load_probe_data(inspected, _PROBE_S, None, None)).activations
        weight = max(TensorStats.of(each).rms for each in inspected.model.encoder.parameters() if each.ndim > 1)
        output = max(stats.rms for name, stats in outputs.items() if name.startswith("encoder"))
        lines.append(f"{weight:.2f} and {output:.1f} at update {update}")
    return "; ".join(lines)


def main(librispeech: str, out: str, seconds: str, *names: str) -> None:
    if unknown := set(names) - {*ENCODERS, *OPTIMIZERS}:
        sys.exit(f"There is no encoder or optimiser {min(unknown)}. Give some of: {' '.join(ENCODERS + OPTIMIZERS)}")
    encoders, optimizers = ([name for name in known if name in names] or known for known in (ENCODERS, OPTIMIZERS))
    cells = {
        f"{encoder}, {optimizer}": Cell(Path(librispeech), StageRunner(Path(out)), float(seconds), encoder, optimizer)
        for encoder in encoders
        for optimizer in optimizers
    }
    next(iter(cells.values())).warm_up()
    for name, cell in cells.items():
        losses = ", ".join(f"{_loss(result):.3f} at {rate:g}" for rate, result in cell.sweep.items())
        print(f"{name}: validation loss {losses}", flush=True)
    for name, cell in cells.items():
        for seed in SEEDS:
            encoder = cell.pretrained(cell.best_rate, seed, cell.updates)
            result = cell.finetuned(encoder, seed)
            print(
                f"{name}, seed {seed}: validation loss {encoder['valid_loss']:.3f} after {_effort(encoder)}; "
                f"CER {rate_with_interval(result, 'cer')} after {_effort(result)}",
                flush=True,
            )
    for name, cell in cells.items():
        for rate, result in cell.stressed().items():
            print(f"{name}, at {rate:g}: {_outcome(result)}", flush=True)
        result = cell.long_run()
        print(f"{name}, long at {cell.best_rate:g}: {_outcome(result)}; largest rms {_growth(result)}", flush=True)


def _effort(result: Result) -> str:
    return f"{result['updates']} updates in {result['minutes']:.2f} min"


def _outcome(result: Result) -> str:
    return "rolled back" if result["rollbacks"] else f"validation loss {result['valid_loss']:.3f}"


if __name__ == "__main__":
    main(*sys.argv[1:])
