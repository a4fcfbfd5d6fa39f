"""What the command lines of `finetune.py` and `dpo.py` share, and the optimizer that they make."""

import argparse
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from arguments import whole_number

import zero_jax

WARMUP_STEPS = 10
HAS_CPU_FLOAT16 = jax.__version_info__ >= (0, 12)  # In `dot_product_attention`.


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add, default = parser.add_argument, "default: %(default)s"
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a folder, or a name on Hugging Face; {default}",
    )
    add("--output", type=pathlib.Path, required=True, help="the run's folder")
    add("--encoding", help="of the file to train on; default: UTF-8")
    add("--chat-template", type=pathlib.Path, metavar="FILE", help="in place of the model's own")
    add("--raw", action="store_true", help="give prompts that are strings no chat template")
    for name, value, least, meaning in [
        ("steps", 100, 1, f"optimizer steps in all; {default}"),
        ("batch", 8, 1, f"rows or pairs in a step, over all devices; {default}"),
        ("microbatches", 1, 1, f"parts of a batch that run in turn, to save memory; {default}"),
        ("context", None, 1, "tokens in a row; default: 128 of text, or a record's, up to 2048"),
        ("seed", 0, 0, f"for the batches, and any adapters; {default}"),
    ]:
        add(f"--{name}", type=whole_number(least), default=value, metavar="N", help=meaning)
    dtypes = ["bfloat16", "float16", "float32"]
    add("--dtype", choices=dtypes, help="default: bfloat16, or float16 on a T4")
    add("--export-dtype", choices=["bfloat16", "float32"], default="float32", help=default)
    return parser


def positive(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def run(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    train: Callable[[zero_jax.Zero, argparse.Namespace], None],
) -> None:
    """Calls `train` at stage 3. Bad input ends in a message, without a traceback."""
    args = parser.parse_args(argv)
    try:
        zero = zero_jax.Zero(stage=3, pad=True)  # Padding lets any number of devices share a model.
        args.dtype = dtype_for(zero.mesh.devices.flat[0], args.dtype)
        if args.batch % (zero.mesh.size * args.microbatches):
            times = f" times the {args.microbatches} micro-batches" * (args.microbatches > 1)
            raise ValueError(f"--batch must be a multiple of the {zero.mesh.size} devices{times}.")
        train(zero, args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def simulate_devices() -> None:
    if "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", 8)  # Unused if there is an accelerator.


def dtype_for(device: Any, asked: str | None = None) -> str:
    """GPUs before Ampere, such as the T4, have no bfloat16 matmul, and TPUs none in float16."""
    is_old = re.match(r"[1-7]\.", getattr(device, "compute_capability", ""))
    native = "float16" if is_old else "bfloat16"
    has_both = device.platform == "gpu" or (device.platform == "cpu" and HAS_CPU_FLOAT16)
    if asked not in (None, native, "float32") and (is_old or not has_both):
        raise ValueError(
            f"With jax {jax.__version__}, a {device.device_kind} has no {asked}. "
            f"Use --dtype {native} or float32."
        )
    return asked or native


def optimizer(zero: zero_jax.Zero, args: argparse.Namespace) -> optax.GradientTransformation:
    # Constant after the warm-up, so that a finished run can be resumed for more steps.
    peak = args.learning_rate
    rate = optax.linear_schedule(peak / WARMUP_STEPS, peak, WARMUP_STEPS - 1)
    return zero.optimizer(
        optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adam(rate)),
        loss_scale="dynamic" if args.dtype == "float16" else None,
    )


def check_finite(loss: float, args: argparse.Namespace) -> float:
    """A loss scale keeps gradients in range, but not the activations of the forward pass."""
    if np.isfinite(loss):
        return loss
    cause = "The model overflows float16. Use --dtype float32."
    other = "Check the model's weights, or lower --learning-rate."
    raise ValueError(
        f"The validation loss is {loss}. {cause if args.dtype == 'float16' else other}"
    )


def report_skipped(opt_state: Any, args: argparse.Namespace) -> None:
    if skipped := int(zero_jax.metrics(opt_state).skipped):
        is_scaled = args.dtype == "float16"
        advice = "A few are, as the loss scale settles." if is_scaled else "Lower --learning-rate."
        print(f"{skipped} steps had non-finite gradients and were skipped. {advice}")
