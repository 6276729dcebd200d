"""The model, traced by PyTorch into the programs that MAX compiles. It needs no MAX."""
