"""Records what DeepSpeed does on a tiny language model, on CPU ranks over gloo.

It needs the `peers` group.

    python benchmarks/record_deepspeed.py tests/data                    # the built-in plan
    python benchmarks/record_deepspeed.py OUT --plan plan.json          # another of its shape
    python benchmarks/record_deepspeed.py OUT --only 'fp32_stage[23]' --checkpoints DIR

A case that plain PyTorch can express is also run in float64 in one process, and the distance
between the two runs is stored with it.
"""

# PyTorch and DeepSpeed are not among the project's dependencies.
# mypy: disable-error-code="import-not-found"

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
from deepspeed.runtime.precision_config import DeepSpeedFP16Config
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed_plan import Json, builtin_plan
from torch import nn

RMS_EPS = 1e-6

Weights = dict[str, Any]


def make_problem(spec: Json) -> tuple[Weights, np.ndarray]:
    """Initial weights (exact in bfloat16) and tokens that follow a noisy permutation."""
    rng = np.random.default_rng(spec["seed"])
    vocab, dim, hidden = spec["vocab"], spec["dim"], spec["hidden"]
    weights: Weights = {"embed.weight": rng.normal(0, 0.25, (vocab, dim))}
    for i in range(spec["blocks"]):
        weights[f"blocks.{i}.g"] = rng.normal(1, 0.1, dim)
        weights[f"blocks.{i}.w1"] = rng.normal(0, dim**-0.5, (hidden, dim))
        weights[f"blocks.{i}.b1"] = rng.normal(0, 0.1, hidden)
        weights[f"blocks.{i}.w2"] = rng.normal(0, 0.5 * hidden**-0.5, (dim, hidden))
    weights["final_g"] = rng.normal(1, 0.1, dim)
    weights = {k: torch.tensor(v).bfloat16().float().numpy() for k, v in weights.items()}

    successor = rng.permutation(vocab)
    shape = (spec["steps"] * spec["max_accum"], spec["rows"])
    columns = [rng.integers(vocab, size=shape)]
    for _ in range(spec["length"]):
        noisy = rng.random(shape) < spec["noise"]
        columns.append(np.where(noisy, rng.integers(vocab, size=shape), successor[columns[-1]]))
    return weights, np.stack(columns, -1).astype(np.int32)


def rmsnorm(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + RMS_EPS)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, dim: int, hidden: int):
        super().__init__()
        self.g = nn.Parameter(torch.empty(dim))
        self.w1 = nn.Parameter(torch.empty(hidden, dim))
        self.b1 = nn.Parameter(torch.empty(hidden))
        self.w2 = nn.Parameter(torch.empty(dim, hidden))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.tanh((rmsnorm(x) * self.g) @ self.w1.T + self.b1) @ self.w2.T


class TinyLM(nn.Module):
    def __init__(self, spec: Json, weights: Weights):
        super().__init__()
        self.embed = nn.Embedding(spec["vocab"], spec["dim"])
        self.blocks = nn.ModuleList(
            Block(spec["dim"], spec["hidden"]) for _ in range(spec["blocks"])
        )
        self.final_g = nn.Parameter(torch.empty(spec["dim"]))
        self.head = nn.Linear(spec["dim"], spec["vocab"], bias=False)
        self.head.weight = self.embed.weight
        for name, param in self.named_parameters():
            param.data.copy_(torch.from_numpy(weights[name]))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = self.head(rmsnorm(x) * self.final_g).float()
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def run_deepspeed(case: Json, spec: Json, checkpoint_dir: Path | None) -> tuple[Json, Weights]:
    weights, tokens = make_problem(spec)
    model = TinyLM(spec, weights)
    config = json.loads(json.dumps(case["ds_config"]))
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    rank, world = dist.get_rank(), dist.get_world_size()
    accum, rows = engine.gradient_accumulation_steps(), engine.train_micro_batch_size_per_gpu()
    assert rows * world == spec["rows"]
    unwrapped = isinstance(engine.optimizer, torch.optim.Optimizer)  # As in fp32 at stage 0.

    log: Json = {key: [] for key in ("loss", "grad_norm", "lr", "loss_scale", "skipped")}
    for step in range(spec["steps"]):
        log["lr"].append(float(engine.optimizer.param_groups[0]["lr"]))
        log["loss_scale"].append(float(getattr(engine.optimizer, "loss_scale", 1.0)))
        total = torch.zeros((), dtype=torch.float64)
        for micro in range(accum):
            batch = tokens[step * accum + micro, rank * rows : (rank + 1) * rows]
            loss = engine(torch.from_numpy(batch).long())
            total += loss.detach()
            poisoned = step in case["poisoned_steps"] and rank == world - 1 and micro == 0
            engine.backward(loss * math.inf if poisoned else loss)
            if unwrapped and micro == accum - 1:  # The engine reports no norm on this path.
                norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            engine.step()
        dist.all_reduce(total)
        norm = float(norm if unwrapped else engine.get_global_grad_norm())
        log["loss"].append(total.item() / (world * accum))
        log["grad_norm"].append(norm if math.isfinite(norm) else None)
        log["skipped"].append(not engine.was_step_applied())

    read = (lambda p: p) if unwrapped else safe_get_full_fp32_param
    final = {name: read(p).detach().numpy().copy() for name, p in model.named_parameters()}
    if checkpoint_dir:
        engine.save_checkpoint(str(checkpoint_dir))
    record = {
        "versions": {"deepspeed": deepspeed.__version__, "torch": torch.__version__},
        "optimizer_class": type(engine.basic_optimizer).__name__,
        "steps": log,
    }
    engine.destroy()
    return record, final


def run_scheduler(script: Json) -> Json:
    """Steps a scheduler by itself, and notes the rate of each update."""
    optimizer = torch.optim.Adam([nn.Parameter(torch.zeros(1))], lr=script["optimizer_lr"])
    section = script["scheduler"]
    scheduler = getattr(lr_schedules, section["type"])(optimizer, **section["params"])
    rates = []
    for _ in range(script["steps"]):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        scheduler.step()
    return {**script, "lr": rates}


def run_loss_scaler(script: Json) -> Json:
    """Feeds a scripted overflow sequence to the scaler that ZeRO builds from an fp16 section."""
    config = DeepSpeedFP16Config(enabled=True, **script["fp16"])
    scaler = CreateLossScaler(
        torch.half, config.loss_scale, config.loss_scale == 0, config.dynamic_loss_scale_args()
    )
    record: Json = {
        "fp16": script["fp16"],
        "overflow": [],
        "scale_used": [],
        "scale_after": [],
        "raises_at": None,
    }
    for step, flag in enumerate(script["overflow"]):
        record["overflow"].append(flag == "1")
        record["scale_used"].append(float(scaler.loss_scale))
        try:
            scaler.update_scale(flag == "1")
        except Exception as error:  # DeepSpeed raises a bare Exception at the floor.
            if "minimum" not in str(error):
                raise
            record["raises_at"] = step
            break
        record["scale_after"].append(float(scaler.loss_scale))
    return record


def has_plain_run(config: Json) -> bool:
    scheduler = config.get("scheduler", {}).get("type", "WarmupLR")
    return config["optimizer"]["type"] not in ("Lion", "Muon") and scheduler.startswith("Warmup")


def plain_lr(config: Json, updates_done: int) -> float:
    base = config["optimizer"]["params"]["lr"]
    if "scheduler" not in config:
        return base
    kind, p = config["scheduler"]["type"], config["scheduler"]["params"]
    i, warm = updates_done - 1, max(2, p["warmup_num_steps"])
    if kind == "WarmupCosineLR":
        low, high = base * p.get("warmup_min_ratio", 0.0), base
    else:
        low, high = p.get("warmup_min_lr", 0.0), p["warmup_max_lr"]
    if i < 0:
        return 0.0 if kind == "WarmupCosineLR" else low
    if i < warm:
        return low + (high - low) * (
            i / warm if p.get("warmup_type") == "linear" else math.log(i + 1, warm)
        )
    if kind == "WarmupLR":
        return high
    span = max(1, p["total_num_steps"] - warm)
    if kind == "WarmupDecayLR":
        return low + (high - low) * max(0.0, (p["total_num_steps"] - i) / span)
    floor = p.get("cos_min_ratio", 1e-4)
    return base * (
        floor + (1 - floor) * math.cos(math.pi / 2 * min(1.0, (i - warm + 1) / span)) ** 2
    )


def run_plain(case: Json, spec: Json) -> tuple[Json, Weights]:
    """The same training in float64, on whole batches, with no DeepSpeed and its own model code."""
    config = case["ds_config"]
    weights, tokens = make_problem(spec)
    w = {k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in weights.items()}
    kind, params = config["optimizer"]["type"], dict(config["optimizer"]["params"])
    params.pop("torch_adam", None)
    if params.pop("adam_w_mode", True) and kind == "Adam":
        kind = "AdamW"
    optimizer = getattr(torch.optim, kind)(w.values(), **params)
    accum = config.get("gradient_accumulation_steps")
    accum = accum or config["train_batch_size"] // spec["rows"]

    log: Json = {"loss": [], "grad_norm": [], "lr": []}
    done = 0
    for step in range(spec["steps"]):
        batch = torch.from_numpy(tokens[step * accum : (step + 1) * accum]).flatten(0, 1).long()
        x = w["embed.weight"][batch[:, :-1]]
        for i in range(spec["blocks"]):
            g, w1, b1, w2 = (w[f"blocks.{i}.{k}"] for k in ("g", "w1", "b1", "w2"))
            x = x + F.linear(F.linear(F.rms_norm(x, g.shape, g, RMS_EPS), w1, b1).tanh(), w2)
        logits = F.linear(
            F.rms_norm(x, w["final_g"].shape, w["final_g"], RMS_EPS), w["embed.weight"]
        )
        loss = -logits.log_softmax(-1).gather(-1, batch[:, 1:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(
            w.values(), config.get("gradient_clipping", 1.0) or math.inf
        )
        optimizer.param_groups[0]["lr"] = plain_lr(config, done)
        for key, value in zip(
            log, (loss.item(), norm.item(), optimizer.param_groups[0]["lr"]), strict=True
        ):
            log[key].append(value)
        if step not in case["poisoned_steps"]:
            optimizer.step()
            done += 1
    return log, {k: v.detach().numpy() for k, v in w.items()}


def distance(
    log: Json, final: Weights, other_log: Json, other_final: Weights, initial: Weights
) -> Json:
    def worst(key: str, relative: bool) -> float:
        pairs = [(a, b) for a, b in zip(log[key], other_log[key], strict=True) if a is not None]
        return max(abs(a - b) / (abs(b) if relative else 1) for a, b in pairs)

    ours, theirs, start = (
        np.concatenate([tree[k].ravel() for k in initial]).astype(np.float64)
        for tree in (final, other_final, initial)
    )
    figures = {
        "loss_rel": worst("loss", True),
        "grad_norm_rel": worst("grad_norm", True),
        "lr_abs": worst("lr", False),
        "weights_abs": np.abs(ours - theirs).max(),
        "update_rel_l2": np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start),
    }
    return {k: float(f"{v:.2g}") for k, v in figures.items()}


def write_json(path: Path, value: Json) -> None:
    text = json.dumps(value, indent=1, allow_nan=False)
    # Flat lists go on one line.
    text = re.sub(r"\[[^\[\]{}]*\]", lambda m: json.dumps(json.loads(m.group())), text)
    path.write_text(text + "\n")


def join_ranks(rendezvous: str) -> tuple[int, int]:
    torch.set_num_threads(1)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Plain gloo needs no compiler.
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    deepspeed.init_distributed("gloo", init_method=rendezvous, rank=rank, world_size=world)
    return rank, world


def worker(args: argparse.Namespace, plan: Json) -> None:
    rank, world = join_ranks(args.rendezvous)
    folder = args.out / "deepspeed"
    for name, case in plan["cases"].items():
        spec = plan["problems"][case["problem"]]
        if spec["world_size"] != world or not re.fullmatch(args.only, name):
            continue
        record, final = run_deepspeed(case, spec, args.checkpoints and args.checkpoints / name)
        if rank == 0:
            gap = None
            if has_plain_run(case["ds_config"]):
                initial = make_problem(spec)[0]
                gap = distance(record["steps"], final, *run_plain(case, spec), initial)
            write_json(
                folder / "cases" / f"{name}.json", {**case, **record, "distance_from_float64": gap}
            )
            np.savez(folder / "cases" / f"{name}.npz", **final)
            print(f"recorded {name:28} {gap}", flush=True)
    if rank == 0:
        rates = {k: run_scheduler(v) for k, v in plan["schedulers"].items()}
        write_json(folder / "schedulers.json", rates)
        scales = {k: run_loss_scaler(v) for k, v in plan["loss_scalers"].items()}
        write_json(args.out / "deepspeed_loss_scaler.json", scales)
    dist.barrier()
    dist.destroy_process_group()


def launch(world: int, command: list[str]) -> None:
    """Runs `command` once per rank on loopback, and stops the rest as soon as one fails."""
    env = {
        **os.environ,
        "PATH": os.pathsep.join(
            [str(Path(sys.executable).parent), os.environ["PATH"]]
        ),  # For ninja.
        "TORCHDYNAMO_DISABLE": "1",  # Muon would compile its iteration.
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(world),
        "LOCAL_SIZE": str(world),
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = [*command, "--rendezvous", (Path(scratch) / "store").as_uri()]
        ranks = [
            subprocess.Popen(command, env={**env, "RANK": str(r), "LOCAL_RANK": str(r)})
            for r in range(world)
        ]
        try:
            while None in (codes := [p.poll() for p in ranks]) and not any(codes):
                time.sleep(0.2)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    if any(codes):
        sys.exit(f"a rank failed: exit codes {codes}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--plan", type=Path, help="JSON shaped like builtin_plan()")
    parser.add_argument("--only", default=".*", help="regular expression over case names")
    parser.add_argument(
        "--checkpoints", type=Path, help="also save each case's DeepSpeed checkpoint here"
    )
    parser.add_argument("--rendezvous", help=argparse.SUPPRESS)
    args = parser.parse_args()
    plan = json.loads(args.plan.read_text()) if args.plan else builtin_plan()
    if args.rendezvous:
        return worker(args, plan)

    folder = args.out / "deepspeed"
    (folder / "cases").mkdir(parents=True, exist_ok=True)
    write_json(folder / "problems.json", plan["problems"])
    for name, spec in plan["problems"].items():
        weights, tokens = make_problem(spec)
        np.savez(folder / f"{name}_init.npz", **weights)
        np.savez_compressed(folder / f"{name}_tokens.npz", tokens=tokens)
    for world in sorted({spec["world_size"] for spec in plan["problems"].values()}):
        launch(world, [sys.executable, *sys.argv])


if __name__ == "__main__":
    main()
