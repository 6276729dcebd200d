"""The loop that pretraining and fine-tuning share, and the run folders that it writes."""
