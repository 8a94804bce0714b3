"""Time `rampbert prepare` against the tokenizer alone and `datasets.map`, then the dataloader on its output.

python -m benchmarks.prepare SOURCE... --tokenizer NAME
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import multiprocess
import numpy as np

from benchmarks.isolate import run_in_subprocess
from rampbert.config import DataConfig, TrainConfig
from rampbert.data.dataloader import get_dataloader
from rampbert.data.preprocessing.discovery import find_sources
from rampbert.data.preprocessing.documents import read_document_chunks
from rampbert.data.preprocessing.prepare import prepare_directory
from rampbert.data.tokenizer import SpecialIds, load_tokenizer


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the wall-clock time of one call."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_tokenizer_seconds(config: DataConfig) -> float:
    """Time only the tokenizer, on text already in memory, in batches of about 4 MB."""
    tokenizer = load_tokenizer(str(config.tokenizer))
    texts = [
        chunk.text.decode() for source in find_sources(config)[0] for chunk in read_document_chunks(source, config)
    ]
    batch_size, start_time = len(texts) * 2**22 // sum(map(len, texts)), time.perf_counter()
    for start in range(0, len(texts), batch_size):
        tokenizer.encode_batch_fast(texts[start : start + batch_size], add_special_tokens=False)
    return time.perf_counter() - start_time


def run_datasets_map(files: list[str], tokenizer_name: str, cache_directory: str, process_count: int | None) -> None:
    """Tokenize and group in one pass, with the fast encoder and uint16 sequences: faster than the usual two maps."""
    tokenizer = load_tokenizer(tokenizer_name)
    datasets.disable_progress_bars()
    multiprocess.set_start_method("fork", force=True)  # otherwise each worker would repeat the imports
    separator = [SpecialIds.from_tokenizer(tokenizer).sep]

    def tokenize_and_group(batch: dict[str, list[str]]) -> dict[str, Any]:
        encodings = tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(encoding.ids + separator for encoding in encodings), np.uint16)
        return {"input_ids": ids[: len(ids) // 128 * 128].reshape(-1, 128)}

    builder_name = "json" if ".json" in files[0] else "text"
    data = datasets.load_dataset(builder_name, data_files=files, split="train", cache_dir=cache_directory)
    data.map(tokenize_and_group, batched=True, remove_columns=data.column_names, num_proc=process_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", help="JSON Lines, or text with one document per line")
    parser.add_argument("--tokenizer", required=True)
    args = parser.parse_args()
    config, tokenizer = DataConfig(sources=args.sources, tokenizer=args.tokenizer), load_tokenizer(args.tokenizer)
    sources, _ = find_sources(config)
    files = [source.name for source in sources]

    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory) / "prepared"
        measure_datasets_map = partial(run_in_subprocess, measure_seconds, run_datasets_map, files, args.tokenizer)
        timings = {
            "rampbert prepare": run_in_subprocess(measure_seconds, prepare_directory, config, output_directory),
            "bare encode_batch_fast": run_in_subprocess(measure_tokenizer_seconds, config),
            "datasets.map, one process per core": measure_datasets_map(f"{directory}/a", os.cpu_count()),
            "datasets.map, one process": measure_datasets_map(f"{directory}/b", None),
        }
        for name, seconds in timings.items():
            print(f"{name:38}{seconds:7.2f} s {seconds / timings['rampbert prepare']:6.2f} × rampbert's time")

        for masking in ("token", "word", "span"):
            train = TrainConfig(masking=masking, epochs=100)
            batches, start_time = islice(get_dataloader(output_directory, tokenizer, train), 4000), time.perf_counter()
            token_count = sum(batch["input_ids"].numel() for batch in batches)
            tokens_per_second = token_count / (time.perf_counter() - start_time)
            print(f"loader, {masking} masking: {tokens_per_second / 1e6:.1f}M tokens per second")


if __name__ == "__main__":
    main()
