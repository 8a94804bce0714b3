model: {n_layers: 40, d_model: 2048, n_heads: 16, ffn_hidden_size: 5120}
data: {vocab_size: 50368}
train: {seq_len: 256, micro_batch_size: 64, max_batch_size: 128, max_steps: 10, max_lr: 1e-4, mask_prob: 0.3}
run: {compile: false}
