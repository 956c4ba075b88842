"""The mean of a student's weights and those of the teacher that it went on from."""

from dataclasses import replace
from pathlib import Path


def write_average(teacher_path: Path, student_path: Path) -> Path | None:
    """None if their shapes differ, as they do once a student has another head or is made causal."""
    from zipssl.checkpoint import (
        load_checkpoint,
        save_checkpoint,
    )  # It imports torch, which --help should not wait for.

    path = student_path.parent / "averaged" / student_path.name
    # Written again, it would be scored again.
    if path.exists() and path.stat().st_mtime_ns > student_path.stat().st_mtime_ns:
        return path
    teacher, student = load_checkpoint(teacher_path), load_checkpoint(student_path)
    shapes = [{name: tensor.shape for name, tensor in each.model.items()} for each in (teacher, student)]
    if shapes[0] != shapes[1]:
        return None
    means = {name: ((tensor + teacher.model[name]) / 2).to(tensor.dtype) for name, tensor in student.model.items()}
    save_checkpoint(path, replace(student, model=means, result=None))
    return path
