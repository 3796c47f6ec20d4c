"""Runs the migrations inside the transaction that `schema.migrate` has begun."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"],
    version_table="corral_version",
    transactional_ddl=True,
)
context.run_migrations()
