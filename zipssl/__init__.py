"""zipssl: self-supervised speech, from audio to a deployed model."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zipssl.api import CutInfo, EncodedBatch, Task, UserError, load_encoder, load_recognizer, train

__all__ = ["CutInfo", "EncodedBatch", "Task", "UserError", "load_encoder", "load_recognizer", "train"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, and `zipssl --help` has no need of it.
    if name not in __all__:
        raise AttributeError(f"module 'zipssl' has no attribute {name!r}")
    return getattr(importlib.import_module("zipssl.api"), name)


class _CallablePackage(ModuleType):
    """`zipssl.train` names both the loop's package and the public function, so calling the one calls the other."""

    def __call__(self, *arguments: object, **settings: object) -> object:
        return importlib.import_module("zipssl.api").train(*arguments, **settings)


importlib.import_module("zipssl.train").__class__ = _CallablePackage
