"""The one way from indices and a seed to a batch."""
