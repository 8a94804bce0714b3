# The default ramp against constant batch sizes, with two seeds. Give the model's size as overrides. With the --out of
# defaults-long.yaml, it reuses that study's runs.
config: base
common:
  train: {max_tokens: 2e6}
  run: {compile: false, val_interval_tokens: 4e5}
seeds: [0, 1]
variants:
  default: {}
  constant 8: {train.micro_batch_size: 8, train.max_batch_size: 8}
  constant 16: {train.micro_batch_size: 16, train.max_batch_size: 16}
  constant 32: {train.micro_batch_size: 32, train.max_batch_size: 32}
  constant 48: {train.micro_batch_size: 48, train.max_batch_size: 48}
  adaptive: {train.batch_size_anneal_shape: adaptive, train.micro_batch_size: 16, train.max_batch_size: 96}
