"""Triton kernels that find rows' slots, sum their gradients and update them. Offsets are 64-bit throughout."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ..kernels.hashing import GOLDEN, MIX_FIRST, MIX_SECOND

_GOLDEN, _MIX_FIRST, _MIX_SECOND = (tl.constexpr(int(number)) for number in (GOLDEN, MIX_FIRST, MIX_SECOND))


@triton.jit(do_not_specialize=["count", "set_count", "none"])
def probe_sets(
    sets, slot_tables, slot_ids, tables, ids, slots, count, set_count, none, ROWS: tl.constexpr, WAYS: tl.constexpr
):
    """Find the slots of ROWS rows in each program, just as `TorchBackend.find_slots` does."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    table, row_id = tl.load(tables + rows, mask=rows < count, other=0), tl.load(ids + rows, mask=rows < count, other=0)
    bits = row_id.to(tl.uint64, bitcast=True) + table.to(tl.uint64) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * _MIX_FIRST
    bits = (bits ^ (bits >> 27)) * _MIX_SECOND
    chosen = ((bits ^ (bits >> 31)) >> 1).to(tl.int64) % set_count
    held = tl.load(sets + chosen[:, None] * WAYS + tl.arange(0, WAYS)[None, :]).to(tl.int64)
    same = (tl.load(slot_tables + held) == table[:, None]) & (tl.load(slot_ids + held) == row_id[:, None])
    tl.store(slots + rows, tl.min(tl.where(same, held, none), axis=1), mask=rows < count)


@triton.jit(do_not_specialize=["count"])
def add_runs(
    target,
    keys,
    source,
    bags,
    weights,
    edge_keys,
    edge_sums,
    count,
    dim,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Add item `i` to `target[keys[i]]`, for sorted keys. It is `source[bags[i]] * weights[i]`, if those are given.

    A program sums one chunk in order. Its first and last runs may go on in other chunks, so it leaves them in
    `edge_sums` for another pass, if that is given. So one program writes each row, and a long run is summed as a tree.
    """
    chunk = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside, start = columns < dim, chunk * CHUNK
    stop = tl.minimum(start + CHUNK, count)
    first_key, last_key = tl.load(keys + start), tl.load(keys + stop - 1)
    if edge_keys is not None:
        tl.store(edge_keys + 2 * chunk, first_key)
        tl.store(edge_keys + 2 * chunk + 1, last_key)
    total = tl.zeros([WIDTH], tl.float32)
    for i in range(CHUNK):
        at = start + i
        key = tl.load(keys + at, mask=at < stop, other=-1)
        ends = key != tl.load(keys + at + 1, mask=at + 1 < stop, other=-1)
        origin = at
        if bags is not None:
            origin = tl.load(bags + at, mask=at < stop, other=0)
        item = tl.load(source + origin * dim + columns, mask=inside & (at < stop), other=0.0)
        if weights is not None:
            item *= tl.load(weights + at, mask=at < stop, other=0.0)
        total += item
        whole = ends
        if edge_keys is not None:
            whole = ends & (key != first_key) & (key != last_key)
            edge = 2 * chunk + (key != first_key).to(tl.int64)
            tl.store(edge_sums + edge * dim + columns, total, mask=inside & (ends != whole))
        place = target + key.to(tl.int64) * dim + columns
        tl.store(place, tl.load(place, mask=inside & whole, other=0.0) + total, mask=inside & whole)
        total = tl.where(ends, 0.0, total)


@triton.jit
def _round(x, streams, columns, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr, largest):
    """Round stochastically, just as `rounding.round_tensor` does."""
    exponents = tl.maximum((x.to(tl.int32, bitcast=True) >> 23) & 255, LEAST_EXPONENT)
    spacing = ((exponents - MANTISSA_BITS) << 23).to(tl.float32, bitcast=True)
    bits = streams.to(tl.uint64, bitcast=True) + (columns + 1).to(tl.uint64) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * _MIX_FIRST
    bits = (bits ^ (bits >> 27)) * _MIX_SECOND
    draws, units = (bits >> 40).to(tl.float32) * 2.0**-24, tl.div_rn(x, spacing)
    below = tl.floor(units)
    return tl.minimum(tl.maximum((below + (draws < units - below).to(tl.float32)) * spacing, -largest), largest)


@triton.jit(do_not_specialize=["count"])
def update_rows(
    weights,
    state,
    slots,
    gradients,
    scale,
    noise,
    count,
    rate,
    shrink,
    eps,
    keep_second,
    take_second,
    correction,
    keep_first,
    take_first,
    largest,
    DIM: tl.constexpr,
    SECONDS: tl.constexpr,
    FIRSTS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Apply the rule in `optimizers` to ROWS rows in each program. bfloat16 weights come as their bits."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    exists = rows < count
    inside, slot = exists & (columns < DIM), tl.load(slots + rows, mask=exists, other=0)
    direction = tl.load(gradients + rows * DIM + columns, mask=inside, other=0.0) * tl.load(scale)
    square, kept = direction * direction, state + slot * (SECONDS + FIRSTS)
    if FIRSTS > 0:
        direction = keep_first * tl.load(kept + SECONDS + columns, mask=inside, other=0.0) + take_first * direction
        tl.store(kept + SECONDS + columns, direction, mask=inside)
    if SECONDS > 0:
        if SECONDS == 1:
            mean = tl.sum(square, axis=1)[:, None] / DIM
            second = keep_second * tl.load(kept, mask=exists, other=0.0) + take_second * mean
            tl.debug_barrier()  # Every thread of a row reads the number that one of them is about to write.
            tl.store(kept, second, mask=exists)
        else:
            second = keep_second * tl.load(kept + columns, mask=inside, other=0.0) + take_second * square
            tl.store(kept + columns, second, mask=inside)
        direction = direction / (tl.sqrt_rn(second / correction) + eps)
    place = weights + slot * DIM + columns
    stored = tl.load(place, mask=inside, other=0)
    if MANTISSA_BITS == 7:
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    value = shrink * stored.to(tl.float32) - rate * direction
    if noise is not None:
        streams = tl.load(noise + rows, mask=exists, other=0)
        value = _round(value, streams, columns, MANTISSA_BITS, LEAST_EXPONENT, largest)
    if MANTISSA_BITS == 7:
        value = value.to(tl.int32, bitcast=True) >> 16
    tl.store(place, value.to(weights.dtype.element_ty), mask=inside)
