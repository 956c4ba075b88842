"""Errors that a user can fix."""


class UserError(Exception):
    """A fault in the input or the surroundings. Commands print it without a traceback and exit with status 2."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return " ".join(_sentence(part) for part in (self.cause, self.remedy) if part)


class AudioError(UserError):
    """One cut cannot be used. Long jobs skip it and list it, rather than stop."""


class MissingAudioError(AudioError):
    @classmethod
    def of(cls, path: object) -> "MissingAudioError":
        return cls(f"The audio file {path} does not exist.", "Restore it, or prepare the corpus again.")


class StorageError(UserError):
    """A server is down, or may not be read. Every cut on it would fail alike, so none is skipped for it."""


class LaterFormatError(UserError):
    """A later release wrote the file. Unlike a damaged file, it must not be skipped or replaced."""


def missing_extra(purpose: str, extra: str) -> tuple[str, str]:
    """A cause and its remedy."""
    return f"{purpose} needs a library that is not installed", f"Run `pip install 'zipssl[{extra}]'`"


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "\n")) else f"{text}."
