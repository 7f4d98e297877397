"""Writes `products.cuh`, the matrix instructions. Each lists all its registers, which C++ cannot do for any width.

Each function computes `result = left @ right`, or with `adds` adds that to the result. The left operand has 64 rows,
and is an `Operand` or four words in registers.
"""

from collections.abc import Iterable

_CONSTRAINTS = {"float": "f", "u32": "r"}


def products_16_bit(widths: Iterable[int], dtype: str) -> str:
    """`product`, for results with these numbers of columns. `dtype` is "bf16" or "f16"."""
    functions = ["enum Sum { ALONG, DOWN };  // an operand's rows, or its columns"]
    for width in sorted(set(widths)):
        kind = f"k16.f32.{dtype}.{dtype}"
        functions.append(_function("product", width, kind, "float", left_in_registers=True, sums=("RIGHT",)))
        functions.append(_function("product", width, kind, "float", left_in_registers=False, sums=("LEFT", "RIGHT")))
    return "\n".join(functions)


def products_8_bit(keys: int, value_width: int, is_int8: bool) -> str:
    """`score_product`, whose result is the bits of int32 or fp32 values, and `value_product`."""
    in_fp8 = "k32.f32.e4m3.e4m3"
    scores = _function("score_product", keys, "k32.s32.s8.s8" if is_int8 else in_fp8, "u32", left_in_registers=False)
    return scores + _function("value_product", value_width, in_fp8, "float", left_in_registers=True)


def _function(
    name: str, width: int, kind: str, element: str, left_in_registers: bool, sums: tuple[str, ...] = ()
) -> str:
    count = width // 2  # of each thread
    results = [f'"+{_CONSTRAINTS[element]}"(result[{i}])' for i in range(count)]
    left = [f'"r"(left[{i}])' for i in range(4)] if left_in_registers else ['"l"(left.descriptor)']
    inputs = [*left, '"l"(right.descriptor)', '"r"(int(adds))', *(f'"n"(int({side}))' for side in sums)]

    right_at = count + len(left)
    operands = [
        _listed(range(count)),
        _listed(range(count, right_at)) if left_in_registers else f"%{count}",
        f"%{right_at}",
        "adds",
        *(() if "s32" in kind else ("1", "1")),  # the operands' signs
        *(f"%{right_at + 2 + i}" for i in range(len(sums))),
    ]
    template = f"template <{', '.join(f'Sum {side}' for side in sums)}>" if sums else ""
    left_type = "const u32*" if left_in_registers else "Operand"
    return f"""
{template} inline void {name}({element} (&result)[{count}], {left_type} left, Operand right, bool adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{right_at + 1}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{width}{kind} {", ".join(operands)}; }}"
               : {", ".join(results)} : {", ".join(inputs)});
}}"""


def _listed(numbers: range) -> str:
    return "{" + ", ".join(f"%{number}" for number in numbers) + "}"
