"""Private names used to spare DDP its launches for each tensor, which a replayed step cannot hide."""

from lightning.pytorch.strategies import DDPStrategy

from harness.internals.patching import Undo, override


def keep_gradients_in_buckets(strategy: DDPStrategy) -> Undo:
    """Saves DDP a copy, and a launch, for each parameter. A choice of the user's stands."""
    return override(strategy, "_ddp_kwargs", {"gradient_as_bucket_view": True} | strategy._ddp_kwargs)
