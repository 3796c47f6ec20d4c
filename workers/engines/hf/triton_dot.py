"""The product of two tiles, as all our Triton kernels take it."""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Return `total + left @ right` in float32. A row's bits do not depend on its place."""
    if _IS_INTERPRETED:
        # numpy sums each row in an order of its own, which float64 hides.
        product = tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64)
        result = (product if total is None else product + total).to(tl.float32)
    else:
        result = tl.dot(left, right, total, input_precision="ieee")  # The default keeps 10 bits.
    return result
