"""Kept for programs that import `zipcore.errors`. The library is `zipssl`."""
