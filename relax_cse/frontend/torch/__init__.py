"""Reads the files that `torch.export.save` writes."""
