# 5M parameters, for a quick experiment on your own corpus; also the "small" shape of the benchmarks.
#   python train.py configs/small.yaml --data.sources=corpus/
extends: base.yaml

model:
  n_layers: 4
  layer_pattern: GLLL
  d_model: 256
  ffn_hidden_size: 704

data:
  vocab_size: 8192

train:
  seq_len: 128
  max_tokens: 4e6
