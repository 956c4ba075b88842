"""zipssl: self-supervised speech, from audio to a deployed model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zipssl.api import load_encoder, load_recognizer

__all__ = ["load_encoder", "load_recognizer"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `zipssl --help` has no need of it.
    if name not in __all__:
        raise AttributeError(f"module 'zipssl' has no attribute {name!r}")
    from zipssl import api

    return getattr(api, name)
