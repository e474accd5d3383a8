"""Running a model without training it: generation and held-out loss."""
