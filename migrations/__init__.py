"""Alembic migrations. curator runs them itself when it opens a workspace."""
