"""Rival models as one problem."""
