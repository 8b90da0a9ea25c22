"""Rules as text: their syntax trees, the parser and the printer. It knows nothing of tensors."""
