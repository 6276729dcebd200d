"""From Q&A files to fine-tuning batches and scores."""
