"""The snapshots that decide whether a CUDA graph may stand in for a model's Python."""

import argparse
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import create_small_model
from test_train_step import create_batch

from rampbert.distributed.context import DistributedContext
from rampbert.distributed.parallelize import parallelize_model
from rampbert.model.encoder import BERT
from rampbert.model.fp8 import apply_fp8
from rampbert.training.python_state import find_changed_path, take_snapshot

SETTINGS = {"loss_weight": 1.0}


def find_change(model, action, include_rngs=False):
    before = take_snapshot(model, include_rngs)
    action()
    return find_changed_path(before, take_snapshot(model, include_rngs))


def create_model_that_calls(function):
    class Model(BERT):
        gain, step_count = 1.0, 0

        @torch.enable_grad()
        def forward(self, **batch):
            function(self)
            return super().forward(**batch) * SETTINGS["loss_weight"] * self.gain

    return Model(create_small_model().config)


def create_side_effects():
    seen, counter, rng, state = [], itertools.count(), np.random.default_rng(), SimpleNamespace(calls=0)
    return {
        "model.step_count": lambda model: setattr(model, "step_count", model.step_count + 1),
        "seen": lambda _: seen.append(None),
        "counter": lambda _: next(counter),
        "state.calls": lambda _: setattr(state, "calls", state.calls + 1),
        "rng": lambda _: rng.random(),
        "model.last": lambda model: setattr(model, "last", torch.ones(1)),
        "random": lambda _: random.random(),
        "numpy.random": lambda _: np.random.rand(),
        "CPU generator": lambda _: torch.rand(1),
    }


@pytest.mark.parametrize("expected_path", create_side_effects())
def test_side_effect_of_a_pass_is_found(expected_path):
    model, batch = create_model_that_calls(create_side_effects()[expected_path]), create_batch(2)
    model(**batch).backward()
    assert expected_path in find_change(model, lambda: model(**batch).backward(), include_rngs=True)


def test_pass_without_side_effects_changes_nothing():
    model, batch = create_model_that_calls(lambda _: float("nan")), create_batch(2)
    model.threshold, model.cycle = float("nan"), [model.config, {"self": [model.forward]}]
    with apply_fp8(model, "torch"), parallelize_model(model, DistributedContext(), compiled=False, recompute=True):
        model(**batch).backward()
        assert find_change(model, lambda: model(**batch).backward(), include_rngs=True) is None


CALLBACKS = {
    "model.blocks.1.drop.p": lambda model: setattr(model.blocks[1].drop, "p", 0.5),
    "model.head.training": lambda model: model.head.eval(),
    "bias": lambda model: model.head.bias.requires_grad_(False),
    "grad": lambda model: model.zero_grad(),
    "model.config.rope_theta": lambda model: setattr(model.config, "rope_theta", 5.0),
    "_forward_hooks": lambda model: model.final_norm.register_forward_hook(print),
    "bias.hooks": lambda model: model.head.bias.register_hook(print),
    "accumulation hooks": lambda model: model.head.bias.register_post_accumulate_grad_hook(print),
    "options.scale": lambda model: model.options.scale.data.fill_(2),
    "Model.gain": lambda model: setattr(type(model), "gain", 2.0),
    "SETTINGS.loss_weight": lambda _: SETTINGS.update(loss_weight=SETTINGS["loss_weight"] / 2),
}


@pytest.mark.parametrize("expected_path", CALLBACKS)
def test_change_by_a_callback_is_found(expected_path):
    model = create_model_that_calls(lambda _: None)
    model.options = argparse.Namespace(scale=torch.ones(()))
    model(**create_batch(2)).backward()
    assert expected_path in find_change(model, lambda: CALLBACKS[expected_path](model))


def test_global_hook_is_found():
    model = create_small_model()
    before = take_snapshot(model)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert "_global_forward_hooks" in find_changed_path(before, take_snapshot(model))


def test_callback_that_only_evaluates_changes_nothing():
    model = create_small_model()

    def evaluate():
        model.eval()(**create_batch(2))
        model.train()

    assert find_change(model, evaluate) is None
