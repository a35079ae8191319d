"""Train CAREamics models on Zarr images, and predict straight to sharded ones."""

from shardwise.errors import needs_extra

with needs_extra("careamics"):
    from shardwise.integrations.careamics.prediction import predict
    from shardwise.integrations.careamics.stacks import load_stacks
    from shardwise.integrations.careamics.writer import PredictionWriter

__all__ = ["PredictionWriter", "load_stacks", "predict"]
