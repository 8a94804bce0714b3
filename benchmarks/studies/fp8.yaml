# FP8 against bf16. A CPU emulates both slowly, hence the small budget. Prepare the corpus with --vocab-size 2048.
config: base
common:
  train: {max_tokens: 5e5}
  run: {compile: false}
seeds: [0, 1]
variants:
  bf16: {run.precision: bf16}
  fp8: {run.precision: fp8}
