"""A trained model on its own: loading it, ONNX and latency."""
