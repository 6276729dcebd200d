"""A user's own PyTorch model, which maps token ids to logits, in place of ours."""
