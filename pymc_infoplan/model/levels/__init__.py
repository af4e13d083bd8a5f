"""New levels of a model's dimensions: read them, resize the model, and draw their latents."""
