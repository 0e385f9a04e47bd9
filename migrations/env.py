"""Runs inside the transaction that `curator.store.migrate` opens, so a failed migration changes nothing."""

from alembic import context

from curator.store.schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True)
context.run_migrations()
