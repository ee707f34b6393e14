"""AI weather forecasting in flat PyTorch files. The symbolic links here make the top-level files importable."""

__version__ = "0.2.0"
