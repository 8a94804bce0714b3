"""Pretrain BERT-style encoders with batch-size annealing."""

# Imported on first use, so that the command line starts without loading torch.
__lazy_modules__ = [
    "rampbert.benchmarking.timing",
    "rampbert.data.dataloader",
    "rampbert.data.datasets",
    "rampbert.data.tokenizer",
    "rampbert.finetuning.finetune",
    "rampbert.metrics.plotting",
    "rampbert.model.encoder",
    "rampbert.model.loading",
    "rampbert.optim.optimizers",
    "rampbert.studies.comparison",
    "rampbert.studies.runner",
    "rampbert.training.dry_run",
    "rampbert.training.schedule.batch_sizes",
    "rampbert.training.trainer",
]

from rampbert.benchmarking.timing import bench
from rampbert.commands import export, inspect, prepare
from rampbert.config import load_config
from rampbert.data.dataloader import get_dataloader
from rampbert.data.datasets import BERTDataset, InMemoryBERTDataset
from rampbert.data.tokenizer import load_tokenizer
from rampbert.evaluate import evaluate, fill
from rampbert.finetuning.finetune import finetune
from rampbert.metrics.plotting import plot
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.loading import load_model
from rampbert.optim.optimizers import get_optimizer_and_scheduler
from rampbert.studies.comparison import compare
from rampbert.studies.runner import study
from rampbert.training.dry_run import plan
from rampbert.training.schedule.batch_sizes import get_batch_size_schedule
from rampbert.training.trainer import Trainer, train
from rampbert.utils.errors import Diverged, UserError

__all__ = [
    "BERT",
    "BERTConfig",
    "BERTDataset",
    "Diverged",
    "InMemoryBERTDataset",
    "Trainer",
    "UserError",
    "bench",
    "compare",
    "evaluate",
    "export",
    "fill",
    "finetune",
    "get_batch_size_schedule",
    "get_dataloader",
    "get_optimizer_and_scheduler",
    "inspect",
    "load_config",
    "load_model",
    "load_tokenizer",
    "plan",
    "plot",
    "prepare",
    "study",
    "train",
]
