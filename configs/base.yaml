# A small encoder that trains in a few minutes on two CPU cores, with no network.
# For your own text: python train.py configs/base.yaml --data.sources=my.txt
model:
  arch: modern
  n_layers: 2
  d_model: 128
  n_heads: 4
  ffn_hidden_size: 128
  # Narrow windows and a low RoPE base make a small model use its neighbours early.
  local_window: 8
  layer_pattern: GL
  rope_theta: 100
  local_rope_theta: 100

data:
  sources: [builtin:docstrings]
  vocab_size: 4096

train:
  seq_len: 64
  epochs: 10
  max_tokens: 3e6
  micro_batch_size: auto  # `rampbert plan` shows the three derived values
  max_batch_size: auto
  batch_size_anneal_shape: geometric
  batch_size_anneal_frac: 1
  head_start: true
  optimizer: Muon
  muon_lr_scale: 2.5
  muon_momentum: 0.85
  muon_normalize_rows: true
  b1: 0.8
  b2: 0.995
  max_lr: auto
  pct_start: 0.03
  pct_hold: 0.5
  mask_prob: 0.35

run:
  val_interval: 500
