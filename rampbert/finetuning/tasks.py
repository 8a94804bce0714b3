"""Labelled examples: GLUE, from its TSV files or the Hub, or a custom table."""

import csv
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rampbert.data.preprocessing.documents import normalize_for_comparison
from rampbert.data.preprocessing.readers import Record, read_delimited, read_records
from rampbert.data.preprocessing.sources import HUB_PREFIX, Source, is_encodable
from rampbert.finetuning.labels import (
    choose_class_names,
    find_missing_markers,
    infer_regression,
    is_number,
    normalize_label,
)
from rampbert.utils.errors import UserError

HUB_GLUE = "nyu-mll/glue"
MAX_CLASSES = 1000
type Example = tuple[tuple[str, ...], str]  # one text or two, and the label


@dataclass
class Task:
    """The examples of one task, and the metrics that evaluate it."""

    name: str
    metrics: Sequence[str]  # the first is the task's score
    classes: Sequence[str]  # empty for a regression
    train: list[Example]
    dev: dict[str, list[Example]]  # by split name
    skipped: dict[str, int] = field(default_factory=dict)  # counts of records, by reason


@dataclass(frozen=True)
class GlueSpec:
    """The columns, metrics and classes of one GLUE task."""

    columns: tuple[str, ...]  # of the TSV files: the texts, then the label
    hub_text_columns: tuple[str, ...]
    metrics: tuple[str, ...] = ("accuracy",)
    classes: tuple[str, ...] = ("0", "1")  # in the order of the Hub's label ids


PAIR, NLI_CLASSES = ("sentence1", "sentence2"), ("entailment", "not_entailment")
MNLI_CLASSES = ("entailment", "neutral", "contradiction")
GLUE = {
    "cola": GlueSpec(("sentence", "label"), ("sentence",), ("matthews",)),
    "sst2": GlueSpec(("sentence", "label"), ("sentence",)),
    "mrpc": GlueSpec(("#1 String", "#2 String", "Quality"), PAIR, ("f1", "accuracy")),
    "stsb": GlueSpec((*PAIR, "score"), PAIR, ("spearman", "pearson"), ()),
    "qqp": GlueSpec(("question1", "question2", "is_duplicate"), ("question1", "question2"), ("f1", "accuracy")),
    "mnli": GlueSpec((*PAIR, "gold_label"), ("premise", "hypothesis"), classes=MNLI_CLASSES),
    "qnli": GlueSpec(("question", "sentence", "label"), ("question", "sentence"), classes=NLI_CLASSES),
    "rte": GlueSpec((*PAIR, "label"), PAIR, classes=NLI_CLASSES),
    "wnli": GlueSpec((*PAIR, "label"), PAIR),
}


class MissingTaskFilesError(UserError):
    """The directory lacks a task's files."""


def _normalize_name(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def load_glue_task(name: str, directory: Path | None) -> Task:
    """Load from `directory`, which is the GLUE root or the task's own directory; or from the Hub if it is None."""
    if (key := _normalize_name(name)) not in GLUE:
        raise UserError(f"unknown task {name!r}: choose from {', '.join(GLUE)} or all; omit --task for custom data")
    if directory:
        directory = next((path for path in sorted(directory.iterdir()) if _normalize_name(path.name) == key), directory)
    splits = {
        split: _read_tsv_split(key, directory / f"{split}.tsv") if directory else _read_hub_split(key, split)
        for split in ["train", *(["dev_matched", "dev_mismatched"] if key == "mnli" else ["dev"])]
        if split != "dev_mismatched" or not directory or (directory / f"{split}.tsv").exists()
    }
    return Task(key, GLUE[key].metrics, GLUE[key].classes, splits.pop("train"), splits)


def load_custom_task(path: Path, val_path: Path | None, columns: Sequence[str], regression: bool | None) -> Task:
    """Load a labelled table. Without `val_path`, hold out 10% of texts by hash. Dev texts are never trained on."""
    records = _read_labelled_records(path, columns)
    val_records = _read_labelled_records(val_path, columns) if val_path else []
    missing_markers = find_missing_markers([values[-1] for _, values in records])
    record_count = len(records) + len(val_records)
    records, val_records = (
        [(line, values) for line, values in split if normalize_label(values[-1]) not in missing_markers]
        for split in (records, val_records)
    )
    labels = [values[-1] for _, values in records]
    class_names, column_name = choose_class_names(labels), f"{path}: {columns[-1]!r}"
    if regression is None:
        regression = infer_regression(labels, column_name)
    classes = [] if regression else class_names
    examples = _to_examples(records, str(path), columns, classes)
    if len(class_names) < 2 or len(classes) > MAX_CLASSES:
        raise UserError(f"{column_name} has {len(class_names):,} distinct values; a task needs 2 to {MAX_CLASSES:,}")

    if val_path:
        dev = _to_examples(val_records, str(val_path), columns, classes)
    else:
        dev = [example for example in examples if zlib.crc32(_get_text_key(example).encode()) % 10 == 0]
    held_out_texts = set(map(_get_text_key, dev))
    train = [example for example in examples if _get_text_key(example) not in held_out_texts]
    if val_path and not train:
        raise UserError(f"every text of {path} is also in --val {val_path}, so nothing is left to train on")
    if not (train and dev):
        raise UserError(f"{path}: {len(examples)} examples are too few to hold out 10%; pass --val")
    skipped = {
        "missing_labels": record_count - len(records) - len(val_records),
        "excluded_from_training": len(examples) - len(train) if val_path else 0,
    }
    return Task(path.name, ("accuracy",) if classes else ("spearman", "pearson"), classes, train, {"dev": dev}, skipped)


def _read_labelled_records(path: Path, columns: Sequence[str]) -> list[Record]:
    source = Source.from_file(path)
    if source.format == "text":
        raise UserError(f"{path} is not a table: labelled data must be CSV, TSV, JSON Lines, Parquet or Arrow")
    return list(read_records(source, columns))


def _get_text_key(example: Example) -> str:
    return "\0".join(map(normalize_for_comparison, example[0]))


def _read_tsv_split(key: str, path: Path) -> list[Example]:
    if not path.is_file():
        raise MissingTaskFilesError(f"{key} needs {path}, which is missing")
    header = ["source", "label", "original", "sentence"] if key == "cola" else None  # CoLA has no header
    records = read_delimited(Source.from_file(path), GLUE[key].columns, "\t", csv.QUOTE_NONE, header)
    return _to_examples(records, str(path), GLUE[key].columns, GLUE[key].classes)


def _read_hub_split(key: str, split: str) -> list[Example]:
    spec, source = GLUE[key], Source(f"{HUB_PREFIX}{HUB_GLUE}:{key}:{split.replace('dev', 'validation')}", "hub")
    columns = (*spec.hub_text_columns, "label")
    examples = _to_examples(read_records(source, columns), source.name, columns, ())
    return [(texts, spec.classes[int(label)] if spec.classes else label) for texts, label in examples]


def _to_examples(records: Iterable[Record], name: str, columns: Sequence[str], classes: Sequence[str]) -> list[Example]:
    """Validate the records of source `name`. Each label must be in `classes`, or be a number if that is empty."""
    examples, class_names = [], {normalize_label(class_name): class_name for class_name in classes}
    for line_number, (*texts, raw) in records:
        location, label = f"{name}, line {line_number}", normalize_label(raw)
        if not all(isinstance(text, str) and is_encodable(text) for text in texts):
            raise UserError(f"{location}: {' and '.join(columns[:-1])} must be text")
        if isinstance(raw, list | dict) or re.fullmatch(r"-?\d+,\d+", label):
            raise UserError(f"{location}: {raw!r:.40} is not a label (use one class, or a number with a decimal point)")
        if not (label in class_names if classes else is_number(label)):
            expected = f"one of {list(classes)[:12]}" if classes else "a number"
            raise UserError(f"{location}: the label {raw!r:.40} is not {expected}")
        examples.append((tuple(texts), class_names.get(label, label)))
    if not examples:
        raise UserError(f"{name} has no examples")
    return examples
