"""zero_jax beside DeepSpeed, PyTorch FSDP2 and plain `jit`: one model, one batch, one optimizer."""
