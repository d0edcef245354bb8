"""Enrolled classes and images in an SQLite file, with backup and merge."""
