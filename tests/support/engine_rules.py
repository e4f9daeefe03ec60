"""The engines' lookup rules, stated again one count of tokens at a time. Nothing here comes from the product."""

import math


def next_power_of_two(m):
    return 2 ** math.ceil(math.log2(m))


def aiter_gemm(rows, m, n):
    """`rows` maps M to anything."""
    multiple = next(step for limit, step in ((256, 16), (1024, 32), (4096, 64), (math.inf, 128)) if m <= limit)
    for size in (m, math.ceil(m / multiple) * multiple, 8192 if m > 8192 and n > 4096 else next_power_of_two(m)):
        if size in rows:
            return rows[size]
    return None


def aiter_batched_gemm(rows, m):
    padded = m
    if 1 < m <= 16:
        padded = 16
    elif m <= 16384:
        padded = next_power_of_two(m)
    elif m <= 20480:
        padded = 20480
    return rows.get(m) or rows.get(padded)


def aiter_moe(rows, m, activation):
    """`rows` are one shape's, in the file's order, as the csv module reads them."""
    for size in [next_power_of_two(m)] if m < 32768 else [32768] if m < 131072 else [131072, 32768]:
        found = [row for row in rows if int(row["token"]) == size and row.get("_tag") != "flydsl_fallback"]
        if found:
            return next((row for row in found if row["act_type"] == activation), found[0])
    return None


def aiter_triton_gemm(table, m, preshuffled_fp4=False):
    bounds = sorted([31 if preshuffled_fp4 else 1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192])
    if above := [x for x in bounds if m <= x and f"M_LEQ_{x}" in table]:
        return table[f"M_LEQ_{min(above)}"]
    if below := [x for x in bounds if m >= x and f"M_GEQ_{x}" in table]:
        return table[f"M_GEQ_{max(below)}"]
    return table.get("any")


def aiter_triton_moe(table, m):
    return table["small_M" if m < 256 else "medium_M" if m < 1024 else "large_M"]


def nearest(table, m):
    """vLLM's and SGLang's. `min` keeps the first of two that are as near."""
    return table[min((key for key in table if key != "triton_version"), key=lambda key: abs(int(key) - m))]
