"""Attention for one token, in Triton. Like `device`, this module is imported only when a kernel is built."""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _heads(start: tl.tensor, offsets: tl.tensor, is_there: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """One head at each offset, padded with zeros to a size that `tl.dot` takes."""
    column = tl.arange(0, max(triton.next_power_of_2(size), 16))[None, :]
    return tl.load(start + offsets[:, None] + column, is_there[:, None] & (column < size), 0.0)


@triton.jit
def attend(
    operands: tl.tuple,
    strides: tl.tuple,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    splits: tl.tensor,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    block: tl.constexpr,
    stages: tl.constexpr,
    masking: tl.constexpr,
) -> None:
    """A program takes the `group` of queries that share a head of keys, and one split of those keys.

    `operands` are the queries, keys, values and mask, each with `strides` for its batch, its heads and its tokens.
    Each split leaves its own attention in `out`, and in `log_sums` the logarithm of its softmax's denominator.
    """
    program = tl.program_id(0).to(tl.int64)
    split, key_head, sample = program % splits, program // splits % key_heads, program // splits // key_heads
    member = tl.arange(0, max(triton.next_power_of_2(group), 16))
    head, is_head = key_head * group + member, member < group
    query = _heads(operands[0] + sample * strides[0], head * strides[1], is_head, key_size)
    keys = operands[1] + sample * strides[3] + key_head * strides[4]
    values = operands[2] + sample * strides[6] + key_head * strides[7]
    masks = operands[3] + sample * strides[9] + head[:, None] * strides[10]

    column = tl.arange(0, max(triton.next_power_of_2(value_size), 16))
    peak, total = tl.full(member.shape, _LOWEST, tl.float32), tl.zeros(member.shape, tl.float32)
    result = tl.zeros([member.numel, column.numel], tl.float32)
    share = tl.cdiv(length, splits * block) * block
    first = split.to(tl.int32) * share
    for start in tl.range(first, tl.minimum(first + share, length), block, num_stages=stages):
        token = tl.multiple_of(start, block) + tl.arange(0, block)
        is_token = token < length
        key = _heads(keys, token.to(tl.int64) * strides[5], is_token, key_size)
        value = _heads(values, token.to(tl.int64) * strides[8], is_token, value_size)
        scores = tl.dot(query, tl.trans(key)) * scale
        if masking != "none":
            mask = tl.load(masks + token[None, :], is_head[:, None] & is_token[None, :], 0)
            scores += tl.where(mask != 0, 0.0, float("-inf")) if masking == "boolean" else mask.to(tl.float32)
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - highest[:, None]), tl.exp(peak - highest)
        peak, total = highest, total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(value.dtype), value, result * decay[:, None])

    total = tl.where(total == 0, 1.0, total)  # As in PyTorch, a query that may see no key gets zeros.
    row = (sample * key_heads * group + head) * splits + split
    is_stored = is_head[:, None] & (column[None, :] < value_size)
    tl.store(out + row[:, None] * value_size + column[None, :], result / total[:, None], is_stored)
    tl.store(log_sums + row, peak + tl.log(total), is_head)
