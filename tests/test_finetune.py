import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    ANIMAL_HABITATS,
    SHARED_DATA_DIRECTORY,
    generate_sentences,
    requires_shared_data,
    run_cli_expecting_error,
    run_cli_json,
)

import rampbert
from rampbert.finetuning import tasks
from rampbert.finetuning.classifier import Classifier
from rampbert.finetuning.metrics import METRICS


@pytest.fixture(scope="module", params=["modern", "classic"])
def run_directory(request, make_tiny_config, tmp_path_factory):
    return rampbert.train(make_tiny_config(model__arch=request.param, run__dir=tmp_path_factory.mktemp("model"))).dir


def get_animal(text):
    return text.split()[2]


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn_and_scipy(seed):
    sklearn_metrics, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
    predictions, labels = np.random.default_rng(seed).integers(2, size=(2, 50))
    x, y = np.random.default_rng(seed).integers(9, size=(2, 50)) / 2
    assert METRICS["f1"](predictions, labels) == pytest.approx(sklearn_metrics.f1_score(labels, predictions))
    assert METRICS["matthews"](predictions, labels) == pytest.approx(
        sklearn_metrics.matthews_corrcoef(labels, predictions)
    )
    assert METRICS["spearman"](x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
    assert METRICS["matthews"](predictions * 0, labels) == 0


def test_classifier_matches_transformers(run_directory, tokenizer):
    classifier = Classifier(rampbert.load_model(run_directory), 3, run_directory / "final").eval()
    classifier.export(tokenizer, ["a", "b", "c"], Path("out"))
    hf_class = transformers.AutoModelForSequenceClassification
    hf_model, loading_info = hf_class.from_pretrained("out", output_loading_info=True)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    batch = hf_tokenizer(["the fox", "a"], ["old bee", "b"], padding=True, return_tensors="pt")
    assert not any(loading_info.values())
    torch.testing.assert_close(classifier(**{"token_type_ids": None} | dict(batch)), hf_model(**batch).logits)


def test_finetune_on_csv_reaches_high_accuracy_and_exports(run_directory, capsys):
    lines = [
        f'"{text}";{get_animal(text).title() if i % 2 else get_animal(text)}'
        for i, text in enumerate(generate_sentences(600))
    ]
    Path("a.csv").write_text("\ufeffText;Label\r\n" + "\r\n\r\n".join(lines), encoding="utf-8")
    options = ["--seeds=2", "--epochs=12", "--lr=4e-3", "--out=out", "--precision=fp32"]
    (result,) = run_cli_json(capsys, "finetune", run_directory, "--data=a.csv", *options)["results"]
    assert result["metric"] == "accuracy" and len(result["seeds"]) == 2 and result["mean"] > 0.9
    pipeline = transformers.pipeline("text-classification", model="out", device="cpu")
    assert pipeline("The old whale sleeps in the ocean, 3.")[0]["label"] == "whale"


def test_float_labels_in_jsonl_select_regression(run_directory):
    records = [
        {"a": text, "b": "bee", "y": list(ANIMAL_HABITATS).index(get_animal(text)) / 4}
        for text in generate_sentences(600)
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    columns = {"text_column": "a", "pair_column": "b", "label_column": "y"}
    report = rampbert.finetune(run_directory, data="a.jsonl", seeds=1, epochs=12, lr=4e-3, precision="fp32", **columns)
    assert report["results"][0]["metric"] == "spearman" and report["score"] > 0.9


@pytest.mark.parametrize(
    "content, arguments, message",
    [
        ("", ["--task=rtee"], "unknown task 'rtee'"),
        ("", ["--task=rte", "--data=."], "rte needs train.tsv"),
        ("text,label\na,1\nb,0\ntext,label\nc,1", ["--data=a.csv"], "line 4: the header ['text', 'label'] is repeated"),
        ("text,label,label\na,1,x\nb,0,y", ["--data=a.csv"], "the column 'label' is repeated"),
        ("text,label\na,1.1\nb,1.10\nc,2.1", ["--data=a.csv"], "may be class codes or regression targets"),
        ("text,label\n" + "a,401.9\nb,428.1\n" * 3, ["--data=a.csv"], "may be class codes or regression targets"),
        ("text,label\na,1\nb,0", ["--data=a.csv", "--val=a.csv"], "nothing is left to train on"),
        ("", ["--task=rte", "--val=a.csv"], "--val is for custom data"),
        ("", ["--data="], "data is empty"),
        ("text;label\na;1,5\nb;2", ["--data=a.csv"], "line 2: '1,5' is not a label"),
        ("text,label\na,0.5\nb,high\nc,2", ["--data=a.csv"], "line 3: the label 'high' is not a number"),
        ("text,label\na,caf\u00e9\nb,CAFE\u0301\nc,\uff43af\u00e9", ["--data=a.csv"], "1 distinct values"),
        ("text,class\na,1", ["--data=a.csv"], "no field 'label'"),
        ("text,label\na,1\nb,1.0", ["--data=a.csv"], "1 distinct values"),
    ],
)
def test_invalid_input_error_message(capsys, content, arguments, message):
    Path("a.csv").write_text(content, encoding="utf-8")
    assert message in run_cli_expecting_error(capsys, "finetune", "never-read", *arguments)


def load_task_with_labels(labels, regression=None):
    Path("a.csv").write_text("text,label\n" + "".join(f"row {i},{label}\n" for i, label in enumerate(labels * 20)))
    return tasks.load_custom_task(Path("a.csv"), None, ["text", "label"], regression)


@pytest.mark.parametrize(
    "labels, regression, classes, missing_count",
    [
        (["POSITIVE", "POSITIVE", "positive", "Negative", "007", "7"], None, ["007", "7", "Negative", "POSITIVE"], 0),
        (["0", "1", "1", "1.0", "NA", "null", "#N/A", ""], None, ["0", "1"], 80),
        (["EU", "NA", "APAC"], None, ["APAC", "EU", "NA"], 0),
        (["YES", "NO", "NA"], None, ["NO", "YES"], 20),
        (["1.1", "1.10", "250.00"], False, ["1.1", "1.10", "250.00"], 0),
        (["1.1", "1.10", "250.00"], True, [], 0),
        (["1", "2.5", "4.0", "n/a"], None, [], 20),
    ],
)
def test_class_names_and_missing_labels(labels, regression, classes, missing_count):
    task = load_task_with_labels(labels, regression)
    assert (task.classes, task.skipped["missing_labels"]) == (classes, missing_count)
    assert len(task.train) + len(task.dev["dev"]) == 20 * len(labels) - missing_count


def test_val_texts_are_excluded_from_training_and_reported(run_directory, capsys):
    Path("a.csv").write_text("text,label\nThe fox,Yes\nbee,No\ngoat,Yes\nfrog,\n")
    Path("val.csv").write_text("text,label\nthe  FOX,yes\nwhale,no\n")
    report = run_cli_json(capsys, "finetune", run_directory, "--data=a.csv", "--val=val.csv", "--seeds=1", "--out=out")
    expected = {"train_examples": 2, "dev_examples": 2, "excluded_from_training": 1, "missing_labels": 1}
    assert report["data"] == [{"task": "a.csv", "classes": ["No", "Yes"]} | expected]
    assert json.loads(Path("out/config.json").read_text())["id2label"] == {"0": "No", "1": "Yes"}


@requires_shared_data
def test_load_original_glue_files():
    glue = SHARED_DATA_DIRECTORY / "glue"
    for name, sizes in [
        ("SST-2", (67_349, 872)),
        ("CoLA", (8551, 1043)),
        ("rte", (2490, 277)),
        ("sts-b", (5749, 1500)),
    ]:
        task = tasks.load_glue_task(name, glue)
        assert (len(task.train), len(task.dev["dev"])) == sizes
    mnli = tasks.load_glue_task("mnli", glue / "MNLI-sample")
    assert len(mnli.dev["dev_matched"]) == 48 and {label for _, label in mnli.train} == set(mnli.classes)


def test_task_all_skips_missing_tasks(run_directory, capsys):
    tables = {
        "MRPC": 'Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t1\t2\t"fox\tbee\n0\t3\t4\tgoat"\tfrog\n',
        "QQP": "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\tfox\tbee\t1\n1\t1\t2\tgoat\t\t0\n",
    }
    for name, table in tables.items():
        Path("glue", name).mkdir(parents=True)
        for split in ("train", "dev"):
            Path("glue", name, f"{split}.tsv").write_text(table, encoding="utf-8-sig")
    report = run_cli_json(capsys, "finetune", run_directory, "--task=all", "--data=glue", "--seeds=1")
    assert [(result["task"], result["metric"]) for result in report["results"]][::2] == [("mrpc", "f1"), ("qqp", "f1")]
    assert len(report["skipped"]) == 7


def test_load_glue_from_hub_layout(monkeypatch):
    datasets = pytest.importorskip("datasets")
    splits = ["train", "validation_matched", "validation_mismatched"]
    for split in splits:
        datasets.Dataset.from_dict({"premise": ["a"], "hypothesis": [split], "label": [2]}).to_parquet(
            f"hub/mnli/{split}.parquet"
        )
    files = [{"split": split, "path": f"mnli/{split}.parquet"} for split in splits]
    Path("hub/README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'mnli', 'data_files': files}])}\n---\n"
    )
    monkeypatch.setattr(tasks, "HUB_GLUE", "hub")
    assert tasks.load_glue_task("MNLI", None).dev["dev_mismatched"] == [
        (("a", "validation_mismatched"), "contradiction")
    ]
