# Continue a published encoder's pretraining on your own text:
#   python train.py configs/adapt.yaml --model.init_from=FacebookAI/roberta-base --data.sources=corpus/
# Every run with model.init_from takes this `train` section, except for the keys that you set yourself.
model:
  init_from: answerdotai/ModernBERT-base

train:
  epochs: 3
  micro_batch_size: auto  # `rampbert plan` shows the three derived values
  max_batch_size: auto
  batch_size_anneal_shape: geometric
  batch_size_anneal_frac: 1
  optimizer: AdamW
  b1: 0.9
  b2: 0.98
  eps: 1e-6
  max_lr: auto
  pct_start: 0.1
  pct_hold: 0
  mask_prob: 0.15
  negatives: null
