"""Alembic revisions of the store's schema. The store applies them when it opens a database."""
