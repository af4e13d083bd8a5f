"""Plots and HTML summaries."""
