# Wall-clock time to a loss at the size of bert-base: the derived batch range against constant batch sizes. Requires a
# GPU, and --jobs 1. Run it twice, into two directories, because the first run of each shape includes its compilation.
config: bert-base
common:
  train: {max_tokens: 2.4e7}
  run: {kernels: triton, val_interval_tokens: 8e6, max_val_seqs: 2048}
variants:
  default: {}
  constant 128: {train.micro_batch_size: 128, train.max_batch_size: 128}
  constant 32: {train.micro_batch_size: 32, train.max_batch_size: 32}
  default with Muon: {train.optimizer: Muon}
  constant 64: {train.micro_batch_size: 64, train.max_batch_size: 64}
  constant 256: {train.micro_batch_size: 256, train.max_batch_size: 256}
