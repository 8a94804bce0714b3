"""The schedule, optimizer and loader of train.py. To replace one, define a function of that name here."""

import rampbert

# (train_config, train_files) -> the number of sequences in each step, each a multiple of `micro_batch_size`
get_batch_size_schedule = rampbert.get_batch_size_schedule

# (model, train_config) -> (optimizer, scheduler). The scheduler steps once for each micro-batch, as does
# rampbert.optim.lr_scheduler.OneCycleScheduler(optimizer, train_config).
get_optimizer_and_scheduler = rampbert.get_optimizer_and_scheduler

# (train_files, tokenizer, train_config, **options) -> an iterable of micro-batches, from sequence `options["start"]`
get_dataloader = rampbert.get_dataloader
