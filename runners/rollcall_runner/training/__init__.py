"""Trains with Megatron-core: the model, its weights in and out, the loss and checkpoints."""
