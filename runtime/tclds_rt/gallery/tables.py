"""Detects a gallery's optional tables, which are created on first use."""

import sqlite3


def has_table(database: sqlite3.Connection, name: str) -> bool:
    """Return whether `database` has the table `name`."""
    return database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone() is not None
