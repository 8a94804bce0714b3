# A W&B sweep, not a config. From the checkout:
#   wandb sweep configs/sweep.yaml
#   wandb agent ENTITY/rampbert/SWEEP_ID
project: rampbert
program: train.py
command: ["${env}", "${interpreter}", "${program}", configs/base.yaml, "${args}"]
method: random
run_cap: 20
metric: {name: val_loss, goal: minimize}
parameters:
  train.max_lr: {distribution: log_uniform_values, min: 1.0e-3, max: 1.0e-2}
  train.max_batch_size: {values: [64, 128, 256]}
  train.batch_size_anneal_frac: {values: [0.2, 0.5, 0.8]}
