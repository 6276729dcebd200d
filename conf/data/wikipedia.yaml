# For a whole Wikipedia, where a hundredth would hold out tens of millions of tokens.
validation_fraction: 0.001
shard_tokens: 100_000_000
