"""Reductions, pooling, sorts, scans and scatters at open lengths."""

import pytest

from tests.dims.support import assert_right_at
from tests.support import slow

ROWS = """
    x = @param:x -> f32[b,n]
    w = @param:w -> f16[b,n,24]
    k = @param:k -> i8[b,n]
    soft = softmax[axis=1](x)
    norm = layernorm(w)
    mean = reduce_mean[axes={1}](w)
    whole = reduce_mean[axes={1}](k)
    most = reduce_max[axes={0,1}](x)
    @return(soft, norm, mean, whole, most)"""

WINDOWS = """
    dim b[min=0]
    dim n[min=1]
    x = @param:x -> f32[2,b,n]
    first = argmax[axis=2](x)
    last = argmin[axis=2,select_last_index=true](x)
    inside = pooling[lengths={3},padding={1},stride={2}](x)
    padded = pooling[lengths={3},padding={1},stride={2},count_include_pad=true,ceil_mode=true](x)
    largest = pooling[mode=max,lengths={3},padding={1}](x)
    @return(first, last, inside, padded, largest)"""

SCANS = """
    x = @param:x -> i32[b,n]
    along = prefix_scan_sum[axis=1](x)
    down = prefix_scan_sum[axis=0,exclusive=true,reverse=true](x)
    @return(along, down)"""

SORTS = """
    x = @param:x -> f32[b,n]
    few = topk[k=min(n,3),axis=1](x)
    all = topk[k=n,axis=1,largest=false](x)
    a = get_tuple_elem[index=1](few)
    c = get_tuple_elem[index=0](all)
    d = get_tuple_elem[index=1](all)
    @return(a, c, d)"""

SCATTERS = """
    dim b[min=1]
    data = @param:data -> i32[b,3]
    rows = @param:rows -> i32[n]
    updates = @param:updates -> i32[n,3]
    last = scatter(data, rows, updates)
    sums = scatter[reduction=add](data, rows, updates)
    read = gather(data, rows)
    @return(last, sums, read)"""

SIZES = [(1, 1), (3, 7), (0, 5), (2, 0), (37, 64), (2, 129), (130, 33), (1, 5000)]


@pytest.mark.parametrize(
    "text",
    [ROWS, *map(slow, (WINDOWS, SCANS, SORTS, SCATTERS))],
    ids=["rows", "windows", "scans", "sorts", "scatters"],
)
def test_one_build_is_right_at_every_size(text, target):
    sizes = ({"b": b, "n": n} for b, n in SIZES)
    allowed = [x for x in sizes if all(x[name] or f"{name}[min=1]" not in text for name in x)]
    assert not assert_right_at(text, target, allowed).signature.fallbacks
