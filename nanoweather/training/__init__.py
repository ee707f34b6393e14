"""Training settings, run directories, optimizers and CUDA graphs."""
