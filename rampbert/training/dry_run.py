"""`rampbert plan`: the schedule, the model's size, the cost and each rank's memory, without training."""

from typing import Any

import numpy as np
import torch

from rampbert.config import Config, load_config
from rampbert.config.schema import get_world_size
from rampbert.data.mixing import count_samples_per_dataset, count_sequences
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.layout import ParallelLayout
from rampbert.distributed.memory import StageMemory, estimate_memory
from rampbert.model.encoder import BERT
from rampbert.model.flops import count_flops_per_token
from rampbert.training.forward_sizes import select_forward_sizes
from rampbert.training.runtime import resolve_runtime
from rampbert.training.schedule.batch_sizes import is_unbounded
from rampbert.training.startup.resolution import resolve_config, skip_compilation_if_brief
from rampbert.training.validation import open_eval_datasets
from rampbert.utils.display import Report
from rampbert.utils.filesystem import PathLike


def plan(config: Config | PathLike, shown_steps: int = 12) -> Report:
    """Describe a run, with `shown_steps` evenly spaced steps of its schedule. Prepares the data if necessary.

    It assumes $WORLD_SIZE ranks; by default, the fewest that the layout needs.
    """
    config = load_config(config)
    world_size = get_world_size() if get_world_size() > 1 else config.run.model_parallel_size
    distributed = DistributedContext(layout=ParallelLayout.from_config(config.run, world_size))
    runtime, auto_keys = resolve_runtime(config.run, config.train.max_minutes, distributed), config.train.auto_keys
    config, model_config, corpus, schedule = resolve_config(config, runtime)
    runtime = skip_compilation_if_brief(config, model_config, schedule, runtime)
    open_eval_datasets(corpus, config, "val")  # rejects unusable validation data, as the run would
    with torch.device("meta"):
        model = BERT(model_config)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    report = Report(parameters=parameter_count, vocab_size=model_config.vocab_size, hardware=str(runtime))
    report.update({name: getattr(config.train, name) for name in ("micro_batch_size", "max_batch_size", "max_lr")})
    report.update(derived=", ".join(sorted(auto_keys)) or "nothing")
    if not is_unbounded(schedule.batch_sizes):  # with `max_minutes`, these totals are upper bounds
        sequence_count, dataset_sizes = schedule.batch_sizes.sequence_count, count_sequences(corpus.mix, config.train)
        weights = [dataset.weight for dataset in corpus.mix.values()]
        sample_counts = [count.item() for count in count_samples_per_dataset(np.array([sequence_count]), weights)]
        report.update(
            steps=schedule.batch_sizes.step_count,
            microbatches=schedule.total_microbatches,
            sequences=sequence_count,
            tokens=sequence_count * config.train.seq_len,
            flops=sequence_count * config.train.seq_len * count_flops_per_token(model_config, config.train),
            datasets={
                name or "train": {"rows": size, "drawn": count, "repeats": count / max(1, size)}
                for (name, size), count in zip(dataset_sizes.items(), sample_counts, strict=True)
            },
        )
    forward_size = select_forward_sizes(model, config, runtime, schedule.batch_sizes)[0]
    stages = estimate_memory(model_config, config, distributed.layout, forward_size, runtime.device, runtime.dtype)
    memory = [_describe_memory(index, stage) for index, stage in enumerate(stages)]
    return Report(report, forward_size=forward_size, memory_per_rank=memory, schedule=schedule.preview(shown_steps))


def _describe_memory(index: int, stage: StageMemory) -> dict[str, Any]:
    sizes = dict(zip(stage._fields[1:], stage[1:], strict=True), total=stage.total)
    megabytes = {f"{name}_mb": size / 1e6 for name, size in sizes.items()}
    return {"stage": index, "layers": f"{stage.layers[0]}-{stage.layers[-1]}"} | megabytes
