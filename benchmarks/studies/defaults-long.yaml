# As defaults-short.yaml, at ten times the budget.
config: base
common:
  train: {max_tokens: 2e6}
  run: {compile: false, val_interval_tokens: 4e5}
rates: [0.6, 1, 1.7]
variants:
  default: {}
  constant 8: {train.micro_batch_size: 8, train.max_batch_size: 8}
  constant 16: {train.micro_batch_size: 16, train.max_batch_size: 16}
  constant 32: {train.micro_batch_size: 32, train.max_batch_size: 32}
  constant 64: {train.micro_batch_size: 64, train.max_batch_size: 64}
