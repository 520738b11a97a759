"""What is true of an operator, stated once for all passes and analyses.

A trait is a set of operators, by their `Node.kind`. That includes the domain, so an operator that
only shares a standard one's name has no trait. A trait is never claimed falsely, but may be
missing: whoever asks must then leave the node alone.
"""

from __future__ import annotations

from onnxcustom.graph.schemas import BLOCKED, MICROSOFT, ML, OWN, kind_of

Trait = frozenset[str]


def _trait(op_types: str, domain: str = "") -> Trait:
    return frozenset(kind_of(op_type, domain) for op_type in op_types.split())


# Each element of the result follows from the operands' elements at its own place.
ADDITIONS = _trait("Add Sub Sum")
SCALINGS = _trait("Div Mul")
ARITHMETIC = ADDITIONS | SCALINGS
BINARY_ARITHMETIC = ARITHMETIC - {"Sum"}
EXTREMA = _trait("Max Min")
COMPARISONS = _trait("Equal Greater GreaterOrEqual Less LessOrEqual")
_BITWISE = _trait("And BitShift BitwiseAnd BitwiseOr BitwiseXor Or Xor")
BROADCASTING = ARITHMETIC | EXTREMA | COMPARISONS | _BITWISE | _trait("Mean Mod Pow PRelu Where")
"""Elementwise in all their operands."""
FUNCTIONS = _trait(
    "Abs Ceil Cos Erf Exp Floor Identity Log Neg Reciprocal Relu Sigmoid Sign Sin Sqrt Tanh"
)
"""The common functions of one number. They have no setting, and keep its type."""
PRIMITIVES = BROADCASTING | FUNCTIONS | _trait("Cast Not")
"""What formulas are mostly written in: one cheap operation, elementwise in every operand."""
ACTIVATIONS = _trait("Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Softplus")
"""The common activations that are several operations in one kernel."""
UNARY = (FUNCTIONS | ACTIVATIONS) | _trait(
    "Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Cosh IsInf IsNaN Not RegexFullMatch Round "
    "Shrink Sinh Softsign Swish Tan ThresholdedRelu"
)
"""Elementwise in their first operand. Any others are settings."""
COMMUTATIVE = EXTREMA | _trait("Add Mul Sum")
KEEP_ZERO = ADDITIONS | EXTREMA | _trait("Abs Cast Identity Neg Relu Sign Sqrt Tanh")
"""They give zero where all their operands are zero."""
KEEP_ORDER = _trait("Add Clip Exp Log Max Relu Sigmoid Sqrt Tanh")
"""They never fall as an operand rises."""

# The result holds only elements of the first operand.
RESHAPES = _trait("Flatten Identity Reshape Squeeze Unsqueeze")
"""Each of them once, and in the same order."""
PERMUTATIONS = RESHAPES | {"Transpose"}
"""Each of them once."""
VIEWS = PERMUTATIONS | _trait("Expand Slice")
"""At even strides, as a view in NumPy does."""
LOOKUPS = _trait("Gather GatherElements GatherND")
MOVES = VIEWS | LOOKUPS | _trait("Compress Split Tile")

# The result stands for the same numbers as the first operand, but for rounding.
QUANTIZERS = _trait("DynamicQuantizeLinear QuantizeLinear")
CONVERSIONS = _trait("Cast DequantizeLinear Identity QuantizeLinear")
"""In their places, and by settings that do not depend on them."""
CARRIERS = PERMUTATIONS | {"Cast"}
"""Each of them once, and with no scale."""

SUMS = _trait("ReduceMean ReduceSum")
"""The reductions that are linear."""
NORMS = _trait("ReduceL1 ReduceL2 ReduceSumSquare")
REDUCTIONS = SUMS | NORMS | _trait("ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd")
AXES_AS_OPERAND = REDUCTIONS | _trait("Squeeze Unsqueeze")
"""They leave alone the axes that their second operand does not list."""
SOFTMAXES = _trait("Hardmax LogSoftmax Softmax")
"""They keep the shape, and mix the elements along their ``axis`` alone."""
RANKINGS = _trait("ArgMax ArgMin TopK")
"""Their last output has the positions of the largest or the least elements."""
SHAPE_READERS = _trait("Shape Size")
"""They read no element."""

MATRIX_PRODUCTS = _trait("Gemm MatMul")
CONVOLUTIONS = _trait("Conv ConvTranspose")
FLOAT_PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS
NBITS = kind_of("MatMulNBits", MICROSOFT)
PACKED_PRODUCTS = _trait("MatMulBnb4", MICROSOFT) | {NBITS}
"""Of floats, with a matrix that is stored in a few bits."""
INTEGER_PRODUCTS = _trait("ConvInteger MatMulInteger")
STATIC_PRODUCTS = _trait("QLinearConv QLinearMatMul") | _trait("QGemm QLinearConv", MICROSOFT)
"""Each factor comes with its scale and its zero point, so the second is the fourth operand."""
PRODUCTS = FLOAT_PRODUCTS | PACKED_PRODUCTS | INTEGER_PRODUCTS | STATIC_PRODUCTS
PRODUCTS |= _trait("Conv", BLOCKED)

RECURRENT = _trait("GRU LSTM RNN")
LOOPS = _trait("Loop Scan")
RANDOM = _trait(
    "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
) | _trait("BiasDropout BitmaskBiasDropout BitmaskDropout Sampling", MICROSOFT)


def may_be_random(kind: str) -> bool:
    """Tell whether two runs of an operator may differ. In an unknown domain, any may."""
    return kind in RANDOM or kind.rpartition(".")[0] not in ("", ML, MICROSOFT, BLOCKED, OWN)
