# The best encoder that two CPU cores give in a set time.
#   python train.py configs/race.yaml --data.sources=corpus/ --train.max_minutes=5
extends: base.yaml

data:
  vocab_size: 8192

train:
  epochs: null
  max_tokens: null
  max_minutes: 3
  negatives: 1024

run:
  val_interval: null
  max_val_seqs: 256
