"""The Megatron-core trainer: model, weights in and out, loss, checkpoints."""
