"""The user's model that the checkpoint and the export beside this file were made from."""

from torch import nn


class Bigram(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embedding, self.head = nn.Embedding(260, width), nn.Linear(width, 260)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))
