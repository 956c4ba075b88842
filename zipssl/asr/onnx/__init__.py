"""ONNX files for sherpa-onnx, and the checks that they must pass."""
