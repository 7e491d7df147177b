"""The values of `--quantization`, and the class that reads each."""

METHODS = {"ascend": "ModelSlim", "compressed-tensors": "CompressedTensors"}
