"""The training loop. Read trainer.py, then train_step.py and schedule/steps.py."""
