# Tunes the baseline of benchmarks.race. rampbert's step is mathematically equivalent, so this runs on any hardware.
# Each token budget is what the baseline of that size trains on with two Zen 3 cores in 7.75 (short) or 31 (long) minutes.
config: bert-base
common:
  model: {n_heads: 4, n_layers: 2, d_model: 96, ffn_hidden_size: 192}
  train: {epochs: null, micro_batch_size: 32, max_batch_size: 32, mask_prob: 0.3, head_start: false, max_lr: 4.0e-3,
    pct_hold: 0, max_grad_norm: 1, train_workers: 0}
  run: {compile: false, kernels: torch, val_interval: null, max_val_seqs: 2048}
rates: [0.5, 1, 2, 4]
variants:
  short 2 x 96: {train.max_tokens: 1.1e+7}
  short 3 x 96: {train.max_tokens: 8.9e+6, model.n_layers: 3}
  short 2 x 128: {train.max_tokens: 8.0e+6, model.d_model: 128, model.ffn_hidden_size: 256}
  long 4 x 96: {train.max_tokens: 3.1e+7, model.n_layers: 4}
  long 4 x 128: {train.max_tokens: 2.2e+7, model.n_layers: 4, model.d_model: 128, model.ffn_hidden_size: 256}
