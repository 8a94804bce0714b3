extends: small.yaml
model: {n_layers: 6, d_model: 384, n_heads: 6, ffn_hidden_size: 1024}
train: {seq_len: 200, micro_batch_size: 16, max_batch_size: 32, max_steps: 24}
