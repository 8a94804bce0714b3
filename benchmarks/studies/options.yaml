# The options of race.yaml, changed one at a time, at equal tokens.
config: race
common:
  train: {max_minutes: null, max_tokens: 5.5e+6}
  run: {compile: false, kernels: torch, max_val_seqs: 4096}
seeds: [0, 1]
variants:
  race.yaml: {}
  no co-occurrence init: {train.head_start: false}
  AdamW: {train.optimizer: AdamW}
  no windows: {model.local_window: null}
  full softmax: {train.negatives: null}
  no stable phase: {train.pct_hold: 0}
  mask 15%: {train.mask_prob: 0.15}
  mask 35% to 15%: {train.final_mask_prob: 0.15}
