"""Readers of run directories, TensorBoard event files and CSV logs."""
