"""The tokenizer, and a corpus as stored tokens."""
