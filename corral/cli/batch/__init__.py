"""`corral batch`: runs each record of a file through a model, as a batch at a gateway."""

from corral.cli.batch.command import batch

__all__ = ["batch"]
