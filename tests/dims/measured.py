"""Programs with lengths that depend on data, and inputs that give those several sizes."""

import numpy as np

MEASURE = """
dim n[min=0,max=8,typical=4]
x = @param:x -> f32[rows,8]
k = @param:k -> i64[1]
w = @literal{seed=1} -> f32[8,8]
product = dot(x, w)
m = measure[lengths={n}](k)
cut = slice[axes={1},starts={0},ends={n}](product)
positions = iota[length=n]()
total = reduce_sum[axes={1}](cut)
@return(cut, positions, total)
"""

BRANCH = """
dim n[min=0,max=100,typical=4]
dim inner[min=0,max=8,typical=4]
module main
x = @param:x -> f32[rows,8]
k = @param:k -> i64[1]
flag = @param:flag -> bool[]
r = if[lengths={n}](flag, x, k), [then, else]
a = get_tuple_elem[index=0](r)
b = get_tuple_elem[index=1](r)
sum = add(a, b)
@return(sum)

module then
x0 = @param:x0 -> f32[rows,8]
x1 = @param:x1 -> i64[1]
m = measure[lengths={inner}](x1)
cut = slice[axes={1},starts={0},ends={inner}](x0)
other = neg(cut)
twice = sub(cut, other)
@return(cut, twice)

module else
x0 = @param:x0 -> f32[rows,8]
x1 = @param:x1 -> i64[1]
both = concat[axis=1](x0, x0)
@return(both, both)
"""

LOOP = """
dim n[min=8,max=1000,typical=16]
module main
x = @param:x -> f32[rows,8]
k = @param:k -> i64[1]
flag = @param:flag -> bool[]
r = loop[carried=2,lengths={n}](flag, x, k), [body]
grown = get_tuple_elem[index=0](r)
positions = iota[length=n]()
@return(grown, positions)

module body
x0 = @param:x0 -> f32[rows,n]
x1 = @param:x1 -> i64[1]
mean = reduce_mean[axes={1}](x0)
grown = concat[axis=1](x0, mean)
one = @literal{1} -> i64[1]
left = sub(x1, one)
more = greater(x1, one)
again = reshape[dims={}](more)
@return(again, grown, left)
"""


def inputs_for(program, k, flag=True, rows=3):
    x = np.arange(rows * 8, dtype=np.float32).reshape(rows, 8) / 8
    given = {"x": x, "k": np.int64([k]), "flag": np.bool_(flag)}
    return {name: given[name] for name in program.get_parameter_shapes()}
