"""Metrics, forecasters, tables and figures for evaluate.py and plots.py."""
