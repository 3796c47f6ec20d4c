"""The gateway's tables, their migrations, and the removal of what has expired."""
