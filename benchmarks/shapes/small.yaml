# A config for benchmarks.throughput. Set data.train_path to data prepared with this vocab_size.
model: {n_layers: 4, d_model: 256, n_heads: 4, ffn_hidden_size: 704}
data: {vocab_size: 8192}
train: {seq_len: 128, micro_batch_size: 32, max_batch_size: 64, anneal_batch_size: false, max_steps: 40}
