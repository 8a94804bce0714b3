extends: small.yaml
model: {n_layers: 12, d_model: 768, n_heads: 12, ffn_hidden_size: 2048}
data: {vocab_size: 32768}
train: {micro_batch_size: 16, max_batch_size: 32, max_steps: 10, max_lr: 2e-4}
