# The derived defaults against a grid of constant batch sizes and learning rates. Give the model's size as overrides.
config: base
common:
  train: {max_tokens: 2e5}
  run: {compile: false, val_interval: null}
rates: [0.6, 1, 1.7]
variants:
  default: {}
  constant 4: {train.micro_batch_size: 4, train.max_batch_size: 4}
  constant 8: {train.micro_batch_size: 8, train.max_batch_size: 8}
  constant 16: {train.micro_batch_size: 16, train.max_batch_size: 16}
  constant 32: {train.micro_batch_size: 32, train.max_batch_size: 32}
