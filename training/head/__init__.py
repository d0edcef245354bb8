"""The TCDS classification head.

Shapes use C classes, P support images per class, m region descriptors of width d per image, and B queries. Patch
shapes use n patches of width k per image, and R shortlisted classes per query.

Parameter, buffer and submodule names are checkpoint keys or ONNX initializer names. The order of tensor operations
determines the exported graphs, so reordering them invalidates cached engines.
"""

from training.head.head import Head

__all__ = ["Head"]
