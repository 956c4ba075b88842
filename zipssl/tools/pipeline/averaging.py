"""The mean of a student's weights and those of the teacher that it went on from."""

import filecmp
from dataclasses import replace
from pathlib import Path


def write_average(teacher_path: Path, student_path: Path) -> Path | None:
    """None if their shapes differ, as they do once a student has another head or is made causal."""
    # It imports torch, which --help should not wait for.
    from zipssl.checkpoint import load_checkpoint, save_checkpoint

    teacher, student = load_checkpoint(teacher_path), load_checkpoint(student_path)
    shapes = [{name: tensor.shape for name, tensor in each.model.items()} for each in (teacher, student)]
    if shapes[0] != shapes[1]:
        return None
    means = {name: ((tensor + teacher.model[name]) / 2).to(tensor.dtype) for name, tensor in student.model.items()}
    path = student_path.parent / "averaged" / student_path.name
    save_checkpoint(draft := path.with_suffix(".new"), replace(student, model=means, result=None))
    if path.exists() and filecmp.cmp(draft, path, shallow=False):
        draft.unlink()  # With a new time, the same file would be scored again.
    else:
        draft.replace(path)
    return path
