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


class LaterFormatError(UserError):
    """A later release wrote the file. Unlike a damaged file, it must not be skipped or replaced."""


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "\n")) else f"{text}."
