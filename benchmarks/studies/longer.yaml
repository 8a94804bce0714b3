# A 16x batch-size warmup, as in bert-base.yaml, on a 4 x 256 model with AdamW and co-occurrence init. Requires a GPU.
config: bert-base
common:
  model: {n_layers: 4, d_model: 256, n_heads: 4, ffn_hidden_size: 704}
  train: {epochs: null, max_tokens: 7.6e+7, micro_batch_size: 64, max_batch_size: 1024, max_lr: 4.0e-3,
    batch_size_anneal_shape: linear, batch_size_anneal_frac: 0.8, mask_prob: 0.15, pct_hold: 0, train_workers: 0}
  run: {kernels: triton, max_val_seqs: 4096}
rates: [0.5, 1, 2]
variants:
  annealed 64 to 1,024: {run.val_interval: 100}
  constant 64: {train.max_batch_size: 64, train.max_lr: 2.0e-3, run.val_interval: 900}
  constant 1,024: {train.anneal_batch_size: false, run.val_interval: 60}
