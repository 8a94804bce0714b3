# A 110M-parameter encoder for one GPU. Give it your corpus:
#   python train.py configs/bert-base.yaml --data.sources=corpus/      (text)
#   python train.py configs/bert-base.yaml --data.train_path=prepared/ (from `rampbert prepare`)
model:
  arch: modern
  n_layers: 12
  d_model: 768
  n_heads: 12
  ffn_hidden_size: 2048

data:
  vocab_size: 32768

train:
  seq_len: 128
  epochs: 4
  max_tokens: 10e9
  micro_batch_size: auto  # `rampbert plan` shows the three derived values
  max_batch_size: auto
  batch_size_anneal_shape: geometric
  batch_size_anneal_frac: 1
  head_start: true  # docs/recipe.md says which of these choices are tested at this size
  max_lr: auto
  pct_start: 0.1
  pct_hold: 0.4
  mask_prob: 0.3
  eps: 1e-8
  weight_decay: 0.01
  max_grad_norm: 0.5
  train_workers: 2

run:
  log_interval: 20
  val_interval: 1000
  max_val_seqs: 8192
