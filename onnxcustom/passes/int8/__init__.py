"""``precision="int8"``: a step's products with frozen matrices, on the CPU's integer kernels."""

from onnxcustom.passes.int8.products import with_integer_products

__all__ = ["with_integer_products"]
