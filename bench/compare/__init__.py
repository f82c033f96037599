"""Times ebbkv beside FBGEMM's training and inference operators, and PyTorch."""
