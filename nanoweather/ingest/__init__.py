"""Reads source files and writes stores."""
