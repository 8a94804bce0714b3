# The options of race.yaml, changed one at a time in the batch-size warmup variant of longer.yaml. Requires a GPU.
config: bert-base
common:
  model: {n_layers: 4, d_model: 256, n_heads: 4, ffn_hidden_size: 704}
  train: {epochs: null, max_tokens: 7.6e+7, micro_batch_size: 64, max_batch_size: 1024, max_lr: 4.0e-3,
    batch_size_anneal_shape: linear, batch_size_anneal_frac: 0.8, mask_prob: 0.15, pct_hold: 0, train_workers: 0}
  run: {kernels: triton, max_val_seqs: 4096}
variants:
  no co-occurrence init: {train.head_start: false}
  Muon: {train.optimizer: Muon}
  Muon at twice the rate: {train.optimizer: Muon, train.max_lr: 8.0e-3}
  hold: {train.pct_hold: 0.4}
  mask 30%: {train.mask_prob: 0.3}
  mask 30% to 15%: {train.mask_prob: 0.3, train.final_mask_prob: 0.15}
  another seed: {train.seed: 1}
