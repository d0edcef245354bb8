"""OpenVINO, which runs a transformer's INT8 graph faster than ONNX Runtime does on x86 with AVX-512 VNNI."""
