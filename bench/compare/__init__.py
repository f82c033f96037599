"""Times ebbkv beside FBGEMM, FBGEMM with TorchRec's id remapping, and PyTorch."""
