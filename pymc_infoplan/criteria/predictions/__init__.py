"""Information about predictions: `ip.Predictions`."""
