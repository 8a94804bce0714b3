"""Apply a run's kernels, precision and parallelism to its model, and create the TrainStep."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rampbert.config import Config
from rampbert.distributed.gradient_reducer import replicate_model
from rampbert.distributed.parallelize import parallelize_model
from rampbert.distributed.pipeline_stages import assign_layers
from rampbert.kernels.dispatch import Backend, set_backends
from rampbert.model.encoder import BERT
from rampbert.model.fp8 import apply_fp8
from rampbert.model.quantization import apply_fake_quantization
from rampbert.optim.optimizers import get_optimizer_and_scheduler
from rampbert.training.forward_sizes import ForwardSizes
from rampbert.training.runtime import Runtime
from rampbert.training.train_step import OptimizerFunction, TrainStep


@contextmanager
def build_train_step(
    model: BERT,
    runtime: Runtime,
    config: Config,
    forward_sizes: ForwardSizes,
    backends: dict[str, Backend],
    get_optimizer_and_scheduler: OptimizerFunction = get_optimizer_and_scheduler,
    load_weights: Callable[[BERT], None] = lambda _: None,
) -> Iterator[TrainStep]:
    """Prepare `model` for training, and yield its step. On exit it is a plain module again, unless it is sharded.

    In a sharded layout `model` may be on the meta device, and `load_weights` must fill its shards.
    """
    distributed, layout = runtime.distributed, runtime.distributed.layout
    with ExitStack() as exit_stack:
        enter = exit_stack.enter_context
        (model if layout.is_sharded else model.to(runtime.device)).train()
        exit_stack.callback(setattr, model.head, "negatives", model.head.negatives)
        model.head.negatives = config.train.negatives
        exit_stack.callback(set_backends, model, {})
        set_backends(model, backends)
        fp8_backend = "triton" if "triton" in backends.values() else "torch"
        fp8 = enter(apply_fp8(model, fp8_backend, runtime.device)) if runtime.precision == "fp8" else None
        weight_dtype = config.train.quantization
        quantizer = enter(apply_fake_quantization(model, weight_dtype)) if weight_dtype else None
        reducer = enter(replicate_model(model, distributed)) if runtime.use_cuda_graph and distributed.mesh else None
        stages = assign_layers(model.config, config.train, layout.pipeline_size) if layout.pipeline_size > 1 else None
        parallel_model = enter(
            parallelize_model(
                model, distributed, runtime.compiled, config.run.recompute, not reducer, stages, load_weights
            )
        )
        step_class: type[TrainStep] = TrainStep
        if layout.is_sharded:
            from rampbert.training.sharded_step import PipelineTrainStep, ShardedTrainStep  # a second to import

            step_class = PipelineTrainStep if stages else ShardedTrainStep
        yield step_class(
            model, parallel_model, runtime, config, forward_sizes, get_optimizer_and_scheduler, fp8, reducer, quantizer
        )
