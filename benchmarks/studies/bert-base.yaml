# The options of race.yaml, added cumulatively at the size of bert-base. Requires a GPU.
config: bert-base
common:
  train: {max_tokens: 1.9e+7, micro_batch_size: 64, max_batch_size: 256, max_lr: 1.0e-3,
    batch_size_anneal_shape: linear, batch_size_anneal_frac: 0.8, mask_prob: 0.15, pct_hold: 0}
  run: {kernels: triton, val_interval: null, max_val_seqs: 2048}
rates: [0.5, 1]
variants:
  AdamW: {train.head_start: false}
  co-occurrence init: {}
  co-occurrence init, stable phase, 30%: {train.pct_hold: 0.4, train.mask_prob: 0.3}
  co-occurrence init, Muon: {train.optimizer: Muon, train.max_lr: 2.0e-3}
  co-occurrence init, stable phase, 30%, Muon: {train.pct_hold: 0.4, train.mask_prob: 0.3, train.optimizer: Muon, train.max_lr: 2.0e-3}
