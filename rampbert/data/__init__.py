"""From raw text to masked micro-batches."""
