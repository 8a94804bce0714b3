"""Turn text into a tokenizer and shards: discovery, readers, documents, then `prepare`."""
