"""Queues and reservations: a job starts only when it has quota and a place."""
