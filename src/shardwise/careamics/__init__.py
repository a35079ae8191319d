"""Train CAREamics models on Zarr images, and predict straight to sharded ones."""

from shardwise.extras import needs_extra

with needs_extra("careamics"):
    from shardwise.careamics.prediction import predict
    from shardwise.careamics.stacks import load_stacks
    from shardwise.careamics.writer import PredictionWriter

__all__ = ["PredictionWriter", "load_stacks", "predict"]
