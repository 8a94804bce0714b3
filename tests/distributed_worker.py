"""The torchrun entry point of test_distributed.py. It runs all jobs of a JSON file, to pay for start-up once."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from distributed_helpers import copy_run_at_step, train_variant
from helpers import call_after_step, drop_timings, patch_train_step
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import rampbert
from benchmarks.layouts import CollectiveCounter
from rampbert.checkpoint import manager
from rampbert.distributed.shards import get_local_shard
from rampbert.kernels.dropout import dropout
from rampbert.optim import muon
from rampbert.training.runtime import resolve_runtime

RANK = int(os.environ["RANK"])


def inject_nan_loss_on_rank_one(train_step):
    def replace_loss(module, inputs, loss):
        return loss * torch.nan if RANK == 1 else loss

    return train_step.parallel_model.register_forward_hook(replace_loss).remove


def interrupt_rank_one(logger):
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGINT)


def observe_step(observations, train_step):
    """Record, over one step: the bytes of the state, the matrices orthogonalized, and which elements were dropped."""
    exit_stack, model = ExitStack(), train_step.model
    orthogonalize = exit_stack.enter_context(patch.object(muon, "orthogonalize", wraps=muon.orthogonalize))

    def record_mask(name, x, p):
        output = dropout(x, p)
        observations.setdefault(name, []).append(hash(tuple((output == 0).flatten().tolist())))
        return output

    if model.config.dropout:
        exit_stack.enter_context(patch("rampbert.kernels.dropout.dropout", partial(record_mask, "residual_masks")))
        exit_stack.enter_context(patch("rampbert.kernels.attention.apply_dropout", partial(record_mask, "head_masks")))

    def finish():
        state = [tensor for fields in train_step.optimizer.state.values() for tensor in fields.values()]
        tensors = [get_local_shard(tensor) for tensor in [*model.parameters(), *state] if torch.is_tensor(tensor)]
        observations["state_bytes"] = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        observations["orthogonalized"] = sum(
            len(call.args[0]) for call in orthogonalize.call_args_list if call.args[0].size(1) <= call.args[0].size(2)
        )
        observations["plain_checksums"] = {
            name: p.double().sum().item() for name, p in model.named_parameters() if type(p) is torch.nn.Parameter
        }
        exit_stack.close()

    return finish


@contextmanager
def observe_saves(observations, kill_step):
    """Record what a sharded save copies and communicates. Kill each rank once it has written part of `kill_step`."""
    copy_shards, write_chunks = manager.CheckpointManager._copy_shards, manager.write_chunks

    def copy_and_record(*args):
        with CollectiveCounter() as counter:
            write, tensors = copy_shards(*args)
        observations.update(saved_bytes=sum(tensor.nbytes for tensor in tensors), save_collectives=list(counter.calls))
        return write, tensors

    def write_and_kill(chunks, directory, rank):
        paths = write_chunks(chunks, directory, rank)
        if kill_step and f"step-{kill_step:08}" in str(directory):
            os.kill(os.getpid(), signal.SIGKILL)
        return paths

    with (
        patch.object(manager.CheckpointManager, "_copy_shards", copy_and_record),
        patch.object(manager, "write_chunks", write_and_kill),
    ):
        yield


def replace_eval_losses(losses):
    return patch("rampbert.training.trainer.compute_eval_metrics", lambda *args: {f"{args[-1]}_loss": losses.pop(0)})


@contextmanager
def use_gradient_reducer_on_cpu():
    """Take the path of a run with CUDA graphs, without the graphs and the streams."""
    with (
        patch(
            "rampbert.training.startup.run_setup.resolve_runtime",
            lambda *args: replace(resolve_runtime(*args), use_cuda_graph=True),
        ),
        patch("rampbert.training.train_step.CudaGraphRunner", return_value=None),
        patch.multiple("torch.cuda", **dict.fromkeys(["Stream", "Event", "current_stream", "stream"], MagicMock())),
    ):
        yield


def run_job(
    config_path,
    stop_after=None,
    nan_steps=(),
    use_reducer=False,
    variant=None,
    fp32_muon=False,
    copy_from=None,
    corrupt=False,
    kill_in_save=None,
    val_losses=None,
):
    """Train, and return this rank's metrics records or error, and its number of gradient reductions."""
    records, reductions, observations = [], [], {}
    if copy_from and RANK == 0:  # the other ranks wait for it to open the run directory
        copy_run_at_step(*copy_from, run_directory := Path(rampbert.load_config(config_path).run.dir))
        if corrupt:
            path = max(run_directory.glob("checkpoints/*/model_shards/*"))
            path.write_bytes(path.read_bytes()[:-4] + b"1234")

    def register_reduction_hooks(train_step):
        for module in train_step.parallel_model.modules():
            if isinstance(module, DistributedDataParallel):
                module.register_comm_hook(
                    module.process_group, lambda group, bucket: reductions.append(1) or allreduce_hook(group, bucket)
                )
            elif isinstance(module, FSDPModule):
                module.set_all_reduce_hook(lambda _: reductions.append(1))  # called after each reduce-scatter

    with (
        use_gradient_reducer_on_cpu() if use_reducer else nullcontext(),
        patch("torch.cpu.get_capabilities", dict) if fp32_muon else nullcontext(),
        patch_train_step(partial(observe_step, observations), [2]),
        observe_saves(observations, kill_in_save),
        replace_eval_losses(val_losses) if val_losses else nullcontext(),
        call_after_step(stop_after, interrupt_rank_one),
        patch_train_step(inject_nan_loss_on_rank_one, nan_steps),
        patch_train_step(register_reduction_hooks, [1]),
    ):
        try:
            run = train_variant(config_path, variant, callbacks=[lambda _, record: records.append(record)])
            result = {"records": drop_timings(records)}
            if run.config.run.parallel == "ddp" and run.config.run.model_parallel_size == 1:  # else it is the export
                result["checksum"] = sum(parameter.double().sum().item() for parameter in run.model.parameters())
        except (rampbert.Diverged, rampbert.UserError) as error:
            result = {"error": str(error)}
    Path(f"{config_path}.{RANK}.observed.json").write_text(json.dumps(observations))
    return result | {"reduction_count": len(reductions)}


if "--share-gpu" in sys.argv:  # NCCL allows only one rank on a GPU
    os.environ["LOCAL_RANK"] = "0"
    torch.distributed.init_process_group("gloo")
for job in json.loads(Path(sys.argv[1]).read_text()):
    Path(f"{job['config_path']}.{RANK}.json").write_text(json.dumps(run_job(**job)))
