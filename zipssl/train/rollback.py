"""Taking a diverged run back to its last good checkpoint, with a lower learning rate."""

from dataclasses import replace

from zipssl.config import from_dict
from zipssl.errors import UserError
from zipssl.files import write_json
from zipssl.messages import format_count, say
from zipssl.train.distributed import RankGroup
from zipssl.train.divergence import DivergenceError
from zipssl.train.progress import Progress
from zipssl.train.setup import Run
from zipssl.train.state import TrainState

MAX_ROLLBACKS = 3  # within the last `_RECENT_SHARE` of the run's length
_RECENT_SHARE = 0.2


def roll_back(run: Run, state: TrainState, ranks: RankGroup, divergence: DivergenceError) -> str:
    """Every rank calls this, once the checkpoints are flushed. It changes `state`, and says what it did."""
    _check_may_roll_back(run, ranks, divergence)
    ranks.barrier()  # the first rank may still be pruning
    failed, exp_dir = replace(state.progress), run.exp_dir
    good = [u for u in exp_dir.saved_updates() if u in failed.rollback_points and u <= divergence.last_good_update]
    notes: list[str] = []
    checkpoint = exp_dir.load_latest(good, notes)
    if not (checkpoint and checkpoint.training):
        raise UserError(
            f"the run diverged: {divergence.symptom}; and {exp_dir.path} has no checkpoint from before that",
            "Start again in another --exp-dir, with a lower --base-lr",
        )
    state.restore_tensors(checkpoint)
    ranks.barrier()  # every rank has read the file before the first one deletes any

    restored = from_dict(Progress, checkpoint.training.progress)
    schedule = replace(failed.schedule, base_lr=min(failed.schedule.base_lr / 2, run.default_lr))
    if checkpoint.training.optimizer != schedule.optimizer:
        schedule = replace(schedule, rewarm_from_s=restored.position.audio_s)
    elif (schedule.rewarm_from_s or 0) > restored.position.audio_s:
        schedule = replace(schedule, rewarm_from_s=None)
    restored.schedule, restored.best_valid, restored.caps = schedule, failed.best_valid, failed.caps
    restored.rollbacks = [*failed.rollbacks, {"update": failed.position.update, "symptom": divergence.symptom}]
    vars(state.progress).update(vars(restored))  # in place, as `run` holds the same object
    if ranks.is_first:
        for note in notes:
            say(note)
        exp_dir.discard_after(restored.position.update)
    return (
        f"{divergence.symptom}; rolling back from update {failed.position.update} to {restored.position.update}, "
        f"and lowering the learning rate from {failed.schedule.base_lr:.3g} to {schedule.base_lr:.3g}"
    )


def _check_may_roll_back(run: Run, ranks: RankGroup, divergence: DivergenceError) -> None:
    progress, exp_dir = run.progress, run.exp_dir
    since = progress.position.update - _RECENT_SHARE * progress.schedule.planned_updates
    tries = sum(rollback["update"] >= since for rollback in progress.rollbacks)
    if run.settings.auto_recover and tries < MAX_ROLLBACKS:
        return
    if ranks.is_first:
        write_json(exp_dir.diverged_path, {"format_version": 1, "last_good_update": divergence.last_good_update})
    ranks.barrier()  # the first rank to raise ends all the others, so that file must be written by then
    why = f"{format_count(tries, 'rollback')} did not help" if run.settings.auto_recover else "--auto-recover is off"
    last_path = exp_dir.checkpoint_path(max(exp_dir.saved_updates(), default=0))
    raise UserError(
        f"the run diverged at update {progress.position.update}, with --base-lr {progress.schedule.base_lr:.3g}: "
        f"{divergence.symptom}; {why}",
        f"`zipssl diagnose {last_path}` shows which module went wrong. If the log names the same cuts each time, "
        "remove them; in fp16, try --precision bf16 or fp32; else lower --base-lr. "
        "Repeating the command goes on from the last good checkpoint, and deletes the later ones",
    )
