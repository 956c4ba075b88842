"""Another name for `zipssl.errors`."""

from zipssl.errors import AudioError, LaterFormatError, UserError

__all__ = ["AudioError", "LaterFormatError", "UserError"]
