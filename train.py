"""The experiment: python train.py CONFIG [--section.key=value ...]

It trains what model.py, data.py and utils.py define. Redefine a name in one of them, and the next run uses it.
"""

__lazy_modules__ = ["data", "model", "utils"]  # so that an invalid config is rejected before torch is imported

import sys
import time

import data
import model
import rampbert
import utils
from rampbert.cli import parse_train_config, run_with_exit_status


def main() -> None:
    start_time = time.monotonic()
    config = parse_train_config(sys.argv[1:])
    trainer = rampbert.Trainer(
        config,
        model=model.BERT,
        dataset_class=data.InMemoryBERTDataset if config.train.in_memory else data.BERTDataset,
        get_batch_size_schedule=utils.get_batch_size_schedule,
        get_optimizer_and_scheduler=utils.get_optimizer_and_scheduler,
        get_dataloader=utils.get_dataloader,
        start_time=start_time,
    )
    trainer.train().raise_for_outcome()


if __name__ == "__main__":
    sys.exit(run_with_exit_status(main))
