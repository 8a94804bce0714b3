"""Compare fp32, plain quantization and quantization-aware training (QAT): loss, SST-2 accuracy, file size and latency.

python -m benchmarks.quantization PREPARED_DIRECTORY --glue GLUE_DIRECTORY --out DIRECTORY
python -m benchmarks.quantization PREPARED_DIRECTORY --model MODEL --out DIRECTORY

The first trains a small model, whose variants branch from one checkpoint. The second quantizes a given model, with no
training. `export_loss`, `sst2` and the latencies are those of the exported files, in stock `transformers` on the CPU.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import rampbert
from benchmarks.baseline import create_dense_labels
from benchmarks.report import Row, format_table
from rampbert.config import Config
from rampbert.data.dataloader import EvalDataset
from rampbert.finetuning.tasks import load_glue_task
from rampbert.metrics.logger import MetricsRecord
from rampbert.model.hf_export import WEIGHTS_FILENAME
from rampbert.model.quantization import WEIGHT_RANGES
from rampbert.training.run import Run
from rampbert.utils.filesystem import check_directory_empty

QUANTIZATION_FRAC = 0.25  # of pretraining, and of fine-tuning
LATENCY_SHAPES = (1, 128), (8, 128)
LATENCY_REPEAT_COUNT = 9


def compare_training_methods(config: Config, glue_directory: Path, out: Path) -> Iterator[Row]:
    def stop_before_quantization(run: Run, record: MetricsRecord) -> None:
        if record.get("tokens", 0) >= (1 - QUANTIZATION_FRAC) * (config.train.max_tokens or 0):
            run.stop()

    parent = rampbert.train(
        rampbert.load_config(config, {"run.dir": out / "parent"}), callbacks=[stop_before_quantization]
    )
    for trained_dtype in (None, *WEIGHT_RANGES):
        directory = out / (trained_dtype or "fp32")
        overrides = {"run.dir": directory / "run", "run.branch_from": parent.dir, "train.quantization": trained_dtype}
        run = rampbert.train(rampbert.load_config(config, overrides))
        options: dict[str, Any] = {
            "quantization": trained_dtype,
            "quantization_frac": QUANTIZATION_FRAC if trained_dtype else 1,
        }
        classifier = directory / "classifier"
        rampbert.finetune(run.dir, "sst2", glue_directory, seeds=1, epochs=1, out=classifier, **options)
        for dtype in [trained_dtype] if trained_dtype else [None, *WEIGHT_RANGES]:
            exported_classifier = directory / f"classifier-{dtype}" if dtype else classifier
            if dtype:
                rampbert.export(classifier, exported_classifier, quantize=dtype)
            accuracy = compute_sst2_accuracy(exported_classifier, glue_directory)
            row = measure_export(run.dir, dtype, config, directory)
            yield {"qat": bool(trained_dtype)} | row | {"sst2": accuracy}


def measure_export(source: Path | str, weight_dtype: str | None, config: Config, out: Path) -> Row:
    """Export `source` into `out`. `loss` is that of the fake-quantized model, and `eval_loss` that of the export."""
    directory = out / f"export-{weight_dtype or 'fp32'}"
    rampbert.export(source, directory, quantize=weight_dtype)
    paths, sequence_count = config.data.train_path or [], config.run.max_val_seqs
    options: dict[str, Any] = {"seq_len": config.train.seq_len, "max_seqs": sequence_count, "precision": "fp32"}
    model = AutoModelForMaskedLM.from_pretrained(directory)
    dataset = EvalDataset(paths, rampbert.load_tokenizer(directory), config.train, "val", sequence_count)
    return {
        "weights": weight_dtype or "fp32",
        "loss": rampbert.evaluate(source, paths, quantize=weight_dtype or "none", **options)["val_loss"],
        "eval_loss": rampbert.evaluate(directory, paths, **options)["val_loss"],
        "export_loss": compute_loss(model, dataset),
        "file_mb": (directory / WEIGHTS_FILENAME).stat().st_size / 1e6,
        "directory": directory,
    }


@torch.no_grad()
def compute_loss(model: Any, dataset: EvalDataset) -> float:
    loss_sum, token_count = 0.0, 0
    for batch in dataset.iterate_batches(16):
        count = int((batch["labels"] >= 0).sum())
        loss_sum += count * model(batch["input_ids"], labels=create_dense_labels(batch)).loss.item()
        token_count += count
    return loss_sum / token_count


@torch.no_grad()
def compute_sst2_accuracy(directory: Path, glue_directory: Path) -> float:
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    matches = []
    for examples in batched(load_glue_task("sst2", glue_directory).dev["dev"], 32):
        inputs = tokenizer([texts[0] for texts, _ in examples], padding=True, return_tensors="pt")
        predictions = [model.config.id2label[index] for index in model(**inputs).logits.argmax(1).tolist()]
        matches += [prediction == label for prediction, (_, label) in zip(predictions, examples, strict=True)]
    return statistics.mean(matches)


@torch.no_grad()
def measure_latencies(directories: list[Path]) -> list[Row]:
    """Each encoder's median pass, in CPU time on one thread. They run in turn, so that other load affects all alike."""
    torch.set_num_threads(1)
    encoders = [AutoModelForMaskedLM.from_pretrained(directory).base_model for directory in directories]
    seconds: list[dict[tuple[int, int], list[float]]] = [defaultdict(list) for _ in encoders]
    for shape, _, index in product(LATENCY_SHAPES, range(LATENCY_REPEAT_COUNT), range(len(encoders))):
        input_ids, start_time = torch.randint(10, 100, shape), time.thread_time()
        encoders[index](input_ids)
        seconds[index][shape].append(time.thread_time() - start_time)
    return [
        {f"ms_{shape[0]}x{shape[1]}": 1e3 * statistics.median(values) for shape, values in timings.items()}
        for timings in seconds
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a prepared directory; with --model, one with that model's tokenizer")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--glue", type=Path, help="the directory of GLUE's TSV files")
    source.add_argument("--model", help="a run, a model directory or a Hub name")
    parser.add_argument("--out", type=Path, required=True, help="a new directory, for the runs and the exports")
    parser.add_argument("--tokens", type=float, default=3e6, help="the pretraining budget")
    parser.add_argument("--max-seqs", type=int, default=1024, help="validation sequences")
    args = parser.parse_args()
    check_directory_empty(args.out)
    overrides = {
        "model.ffn_hidden_size": 384,
        "data": {"sources": None, "train_path": args.data},
        "train.max_tokens": args.tokens,
        "run.compile": False,  # compiling each variant would take longer than training it
        "run": {"device": "cpu", "precision": "fp32", "val_interval": None, "max_val_seqs": args.max_seqs},
    }
    config = rampbert.load_config("base", overrides)
    if args.model:
        rows = [measure_export(args.model, dtype, config, args.out) for dtype in (None, *WEIGHT_RANGES)]
    else:
        rows = list(compare_training_methods(config, args.glue, args.out))
    latencies = measure_latencies([row.pop("directory") for row in rows])
    print(format_table([row | latency for row, latency in zip(rows, latencies, strict=True)]))


if __name__ == "__main__":
    main()
