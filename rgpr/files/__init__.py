"""Saved models and ONNX files. docs/formats.md describes them."""
