"""Small ONNX files give ONNX Runtime's results, or an error that names the cause."""

import pathlib

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm

import relax_cse
from tests.support.modes import LONG
from tests.sweeps.verdicts import difference, runner

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype("float32")


def model(text, imports='"" : 20', **weights):
    made = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]>\n{text}")
    for name, value in weights.items():
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return made


def load(made, shapes=None):
    onnx.save(model(made) if isinstance(made, str) else made, "m.onnx")
    return relax_cse.load("m.onnx", shapes)


def agree(made, *calls):
    """Returns the function that runs the library."""
    run = runner(load(made))
    peer = onnxruntime.InferenceSession("m.onnx")
    for inputs in calls:
        wanted = peer.run(None, {i.name: x for i, x in zip(peer.get_inputs(), inputs, strict=True)})
        assert difference(run(*inputs), wanted, 1e-4, 1e-5) is None
    return run


def renamed(made, index, *names):
    for dim, name in zip(made.graph.input[index].type.tensor_type.shape.dim, names, strict=True):
        dim.Clear()
        if name:
            dim.dim_param = name
    return made


@pytest.mark.parametrize("name", [None, "?", "-1", "None"])
def test_sizes_without_a_real_name_are_independent(name):
    made = renamed(model("g (float[a,b] x) => (float[c,d] y) { y = Neg(x) }"), 0, name, name)
    assert len({*load(made)["main"].params[0].ty.shape}) == 2


def test_a_size_named_as_a_sum_is_one_where_an_op_needs_that():
    text = """g (float[all,1] m, float[past,1] p, float[seq,1] x) => (float[k,2] y)
        { c = Concat<axis=0>(p, x)  y = Concat<axis=1>(c, m) }"""
    calls = [(floats(past + 3, 1), floats(past, 1), floats(3, 1)) for past in (2, 0)]
    made = model(text)
    made.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "past + seq"
    run = agree(made, *calls)
    with pytest.raises(RuntimeError, match=r"past \+ seq|seq \+ past"):
        run(floats(1, 1), floats(2, 1), floats(3, 1))


def test_the_name_of_a_size_is_only_a_label():
    text = """g (float[n,n] x, float[n] z, float[past] p, float[m] mask)
        => (float[a,b] y, float[c] w)
        { y = Add(x, z)  both = Concat<axis=0>(p, z)  w = Mul(both, mask) }"""
    made = renamed(model(text), 3, "past + 1")
    calls = [((3, 4), 4, 2, 6), ((2, 1), 5, 0, 5), ((4, 4), 1, 3, 4)]
    agree(made, *([floats(*x), floats(z), floats(p), floats(m)] for x, z, p, m in calls))
    fixed = load(made, {"x": (3, 4), "z": (4,), "p": (2,), "mask": (6,)})
    assert [int(size) for size in fixed["main"].ret_ty.fields[0].shape] == [3, 4]


def test_attention_keeps_the_labels_that_its_ops_need():
    """The encoder's length and the decoder's have one name, and differ."""
    text = """g (float[b,n,8] q, float[b,8,n] k, float[b,n,8] v, float[b,1,n] m) => (float[b,n,8] y)
        { s = MatMul(q, k)  t = Add(s, m)  w = Softmax(t)  y = MatMul(w, v) }"""
    agree(text, [floats(2, 3, 8), floats(2, 8, 7), floats(2, 7, 8), floats(2, 1, 7)])
    assert relax_cse.build(load(text)).report.launches == 1
    assert dict(load(text)["main"].attrs["usual_sizes"]) == {"n1": "n"}


def test_nodes_need_not_be_in_order():
    text = """g (float[n] x, bool c) => (float[n] y) {
        y = If<then_branch = t () => (float[n] p) { p = Neg(b) },
               else_branch = e () => (float[n] q) { q = Abs(a) }>(c)
        b = Exp(a)  a = Sin(x) }"""
    agree(text, (floats(3), np.array(True)), (floats(3), np.array(False)))


def test_symbols_broadcast_when_one_is_1_and_else_must_be_equal():
    text = "g (float[a,3] x, float[b,3] z) => (float[c,3] y) { s = Add(x, z)  y = Mul(s, x) }"
    run = agree(text, *((floats(a, 3), floats(b, 3)) for a, b in [(4, 4), (1, 4), (4, 1), (1, 0)]))
    with pytest.raises(ValueError, match=r"node `s` \(Add\): the sizes a and b do not broadcast"):
        run(floats(2, 3), floats(4, 3))


MASK = """g (float[b,n] m) => (float[b,n] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
     int64[1] last = {-1}> {
    sb = Shape<start=0, end=1>(m)  sn = Shape<start=1, end=2>(m)  nb = Squeeze(sb)  nn = Squeeze(sn)
    rb = Range(zero, nb, one)  rn = Range(zero, nn, one)
    i = Unsqueeze(rb, second)  j = Unsqueeze(rn, first)
    both = Max(i, j)  s = Shape(both)  ei = Expand(i, s)  ej = Expand(j, s)
    ui = Unsqueeze(ei, last)  uj = Unsqueeze(ej, last)  ij = Concat<axis=-1>(ui, uj)
    picked = GatherND(m, ij)  t = Add(picked, m)
    target = Concat<axis=0>(sb, last)  y = Reshape(t, target) }"""


def test_a_mask_made_from_ranges_keeps_its_shape():
    agree(MASK, [floats(3, 5)], [floats(1, 1)])
    main = load(MASK)["main"]
    tvm.ir.assert_structural_equal(main.ret_ty, main.params[0].ty)


def test_fixed_shapes_fold_all_arithmetic_on_sizes():
    script = load(MASK, {"m": (3, 5)})["main"].script()
    assert "(3, 5)" in script and "T.int64()" not in script and "arange" not in script


def test_sizes_that_depend_on_data():
    text = """g (float[n] x, int64[2] s) => (float[a,b] y, float[k] z, float t) <float zero = {0}>
        { y = Reshape(x, s)  keep = Greater(x, zero)  z = Compress(x, keep)
          t = ReduceSum<keepdims=0>(z) }"""
    run = agree(text, (floats(6), np.array([3, -1])), (-np.ones(4, "float32"), np.array([0, 1])))
    with pytest.raises(ValueError, match="cannot be reshaped"):
        run(floats(6), np.array([4, -1]))


def test_an_index_out_of_range_is_an_error():
    made = model("g (int64[n] i) => (float[n,2] y) { y = Gather(w, i) }", w=floats(5, 2))
    run = agree(made, [np.array([-5, 4, 0])])
    for index in 5, -6:
        with pytest.raises(ValueError, match=r"\(Gather\): an index is out of range .* of 5"):
            run(np.array([0, index]))


def test_a_division_by_zero_is_an_error_and_no_crash():
    text = "g (int32[2] a, int32[2] b) => (int32[2] y) { y = Div(a, b) }"
    run = agree(text, (np.int32([-7, 7]), np.int32([2, -1])))
    assert run(np.int32([-(2**31), 0]), np.int32([-1, 1]))[0].tolist() == [-(2**31), 0]
    with pytest.raises(ValueError, match="divided by zero"):
        run(np.int32([1, 1]), np.int32([1, 0]))


def test_an_input_too_short_for_a_window_is_an_error():
    text = "g (float[1,2,n] x) => (float[1,3,m] y) { y = Conv<strides=[5]>(x, w) }"
    run = agree(model(text, w=floats(3, 2, 10)), [floats(1, 2, 10)], [floats(1, 2, 33)])
    with pytest.raises(ValueError, match="too small for a window of 10"):
        run(floats(1, 2, 9))


@pytest.mark.parametrize(
    "how",
    [
        "strides=[3,2], output_shape=[10,8]",
        "strides=[2,2], group=2, dilations=[2,1], pads=[1,0,2,1], output_padding=[1,0]",
        'strides=[2,3], auto_pad="SAME_LOWER"',
    ],
)
def test_conv_transpose(how):
    text = f"g (float[1,2,h,3] x) => (float[1,c,a,b] y) {{ y = ConvTranspose<{how}>(x, w) }}"
    agree(model(text, w=floats(2, 2, 3, 3)), [floats(1, 2, 3, 3)])


def test_a_function_of_the_model_with_an_attribute():
    text = """g (float[5] x) => (float[5] y)
        { h = mine.Relu<by = 3.0>(x)  y = mine.Relu<by = 0.5>(h) }
        <domain: "mine", opset_import: ["" : 20]>
        Relu <by> (a) => (b) { n = Constant<value_float: float = @by>()  b = Mul(a, n) }"""
    agree(model(text, '"" : 20, "mine" : 1'), [floats(5)])


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (9, "Slice<starts=[1], ends=[3], axes=[0]>(x)"),
        (9, "Softmax(x)"),
        (9, "LeakyRelu<alpha=0.3>(x)"),
        (9, "Pad<pads=[0,1,0,0,0,2], value=1.5>(x)"),
        (7, "Clip<min=-0.5, max=0.25>(x)"),
        (7, "Upsample<scales=[1.0, 2.0, 1.5]>(x)"),
    ],
)
def test_an_old_opset(opset, node):
    text = f"g (float[4,2,4] x) => (float[a,b,c] y) {{ y = {node} }}"
    agree(model(text, f'"" : {opset}'), [floats(4, 2, 4)])


@pytest.mark.parametrize(
    ("op", "gates", "more"),
    [
        ("LSTM", 4, ""),
        pytest.param("GRU", 3, "", marks=LONG),
        ("GRU", 3, ", linear_before_reset=1"),
        ("RNN", 1, ", clip=0.5"),
    ],
)
def test_recurrent_layers_of_any_length(op, gates, more):
    text = f"""g (float[n,b,3] x, int32[b] lengths) => (float[n,2,b,2] y, float[2,b,2] h)
        {{ y, h = {op}<hidden_size=2, direction="bidirectional"{more}>(x, w, r, c, lengths) }}"""
    weights = {
        "w": floats(2, gates * 2, 3),
        "r": floats(2, gates * 2, 2) / 4,
        "c": floats(2, gates * 4),
    }
    calls = [
        (floats(n, len(ends), 3), np.int32(ends))
        for n, *ends in [(5, 5, 3), (37, 20, 35), (20_000, 20_000)]
    ]
    agree(model(text, **weights), *calls)


def test_a_loop_that_stops_itself_and_whose_state_grows():
    text = """g (int64 most, float[n] x, float limit) => (float[k] all, float[steps] sums) {
        go = Constant<value = bool {1}>()
        all, sums = Loop(most, go, x) <body = step (int64 i, bool on, float[m] old)
            => (bool again, float[p] new, float sum) {
            new = Concat<axis=0>(old, x)
            sum = ReduceSum<keepdims=0>(new)  again = Less(sum, limit) }> }"""
    ones = np.ones(2, "float32")
    agree(text, *((np.array(n), ones, np.array(9, "float32")) for n in (0, 1, 3, 2**63 - 1)))


def test_a_branch_that_depends_on_data():
    text = """g (bool c, float[n] x) => (float[k] y) { y = If(c) <
        then_branch = a () => (float[k] t) { t = Concat<axis=0>(x, x) },
        else_branch = b () => (float[n] e) { e = Neg(x) }> }"""
    agree(text, (np.array(True), floats(3)), (np.array(False), floats(3)))


def test_nans_and_infinities_get_through():
    text = """g (float[2,2] x) => (float[2,2] r, float[2,2] z, float[2,1] m) <float zero = {0},
        int64[1] last = {1}> { r = Relu(x)  z = Mul(x, zero)  m = ReduceMax(x, last) }"""
    x = np.float32([[np.nan, 1], [-np.inf, -np.inf]])
    with np.errstate(all="ignore"):
        wanted = np.maximum(x, 0), x * 0, x.max(1, keepdims=True)
    assert difference(runner(load(text))(x), wanted, 0, 0) is None


def test_fused_ops_of_onnx_runtime():
    text = """g (int32[b,n] ids, int32[b,n] mask) => (float[b,n,8] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(
            ids, "", words, places, "", one, bias, mask)
        a = com.microsoft.Attention<num_heads=2>(e, w, c, lengths)
        g = com.microsoft.BiasGelu(a, bias)  f = com.microsoft.FastGelu(g)
        y = com.microsoft.SkipLayerNormalization(f, e, one, bias) }"""
    weights = {"words": floats(9, 8), "places": floats(6, 8), "one": floats(8), "bias": floats(8)}
    made = model(text, '"" : 20, "com.microsoft" : 1', w=floats(8, 24), c=floats(24), **weights)
    agree(made, (np.int32([[1, 8, 3], [4, 0, 0]]), np.int32([[1, 1, 1], [1, 1, 0]])))


def test_random_ops_draw_afresh_and_apart():
    text = """g () => (float[4000] a, float[4000] b) {
        a = RandomNormal<shape=[4000], mean=3.0, scale=2.0>()
        b = RandomNormal<shape=[4000], mean=3.0, scale=2.0>() }"""
    run = runner(load(text))
    draws = np.array([*run(), *run()])
    assert len(np.unique(draws, axis=0)) == 4
    np.testing.assert_allclose([draws.mean(), draws.std()], [3, 2], atol=0.15)


def test_names_are_kept():
    made = model("g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }")
    made.graph.input[0].name = made.graph.node[0].input[0] = made.graph.node[1].input[0] = "in:0 é"
    main = load(made)["main"]
    assert [*main.attrs["input_names"], *main.attrs["output_names"]] == ["in:0 é", "y", "z"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = other.Relu(x)", r"not supported: other.Relu \(node `y`\)"),
        ("a = Det(x) b = Det(x) y = Frob(a)", r"Det \(node `a` and 1 more\), Frob \(node `y`\)"),
        ("y = RandomNormalLike<seed=1.0>(x)", r"`y` \(RandomNormalLike\): its attribute seed=1.0"),
        ("y = Relu<slope=2>(x)", r"`y` \(Relu\): .*slope"),
        ("y = Cast<to=7>(x)", "it gives int64, but the file says float32"),
        ("y = Concat<axis=0>(x, x)", r"the shape \[4, 2\], but the file says \[2, 2\]"),
        ("y = Neg(nowhere)", "nothing before it defines `nowhere`"),
        ("a = Cast<to=17>(x) y = Cast<to=1>(a)", r"`a` \(Cast\): tensors of float8"),
    ],
)
def test_a_refusal_names_the_file_the_node_and_the_cause(body, message):
    made = model(f"g (float[2,2] x) => (float[2,2] y) {{ {body} }}", '"" : 20, "other" : 1')
    with pytest.raises(ValueError, match=f"cannot import m.onnx: .*{message}"):
        load(made)


def test_a_refusal_says_when_fixed_shapes_would_help():
    text = """g (float[n] x) => (float[k] y)
        { s = SplitToSequence(x)  y = ConcatFromSequence<axis=0>(s) }"""
    with pytest.raises(ValueError, match=r"where the model has `n`.*--shape"):
        load(text)
    x = floats(3)
    np.testing.assert_array_equal(runner(load(text, {"x": [3]}))(x)[0], x)


@pytest.fixture
def cached():
    """A model and its data as a download cache keeps them."""
    made = model("g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }", w=np.eye(8, dtype="f"))
    blobs, snapshot = pathlib.Path("blobs"), pathlib.Path("snapshot")
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(made, "snapshot/m.onnx", save_as_external_data=True, location="d", size_threshold=0)
    for name, blob in ("m.onnx", "a1"), ("d", "b2"):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    return snapshot / "m.onnx"


def test_external_data_in_a_download_cache(cached):
    x = floats(1, 8)
    np.testing.assert_array_equal(runner(relax_cse.load(cached))(x)[0], x)


@pytest.mark.parametrize("location", ["link", "../blobs/b2", "../secret", "{}/blobs/b2"])
def test_external_data_elsewhere_is_refused(cached, location):
    pathlib.Path("secret").write_bytes(bytes(256))
    pathlib.Path("snapshot/link").symlink_to("../secret")
    made = onnx.load(cached, load_external_data=False)
    made.graph.initializer[0].external_data[0].value = location.format(pathlib.Path.cwd())
    cached.write_bytes(made.SerializeToString())
    with pytest.raises(ValueError, match="leads outside the model's folder"):
        relax_cse.load(cached)


@pytest.mark.parametrize(
    "body",
    [
        "s = Slice(x, one, end)  d = Concat<axis=0>(s, s)"
        "  a = MatMul(d, w)  b = MatMul(a, w)  y = Add(b, d)",
        "d = Concat<axis=0>(x, x)  e = Exp(d)  f = Reshape(e, rows)"
        "  a = MatMul(f, w)  b = MatMul(a, w)  y = Add(b, f)",
        "y = CumSum(x, zero)",
        "f = Reshape(x, last)  r = Slice(f, last, start, first, last)  y = Reshape(r, rows)",
        "y = Slice(x, last, end, one, last)",
        "main = Neg(x)  y = Exp(main)",
    ],
)
def test_views_scans_and_slices_of_any_size(body):
    numbers = {"one": [1], "first": [0], "last": [-1], "rows": [-1, 8], "zero": 0}
    ends = {"start": [-(2**63)], "end": [2**63 - 1]}
    made = model(
        f"g (float[n,m] x) => (float[a,b] y) {{ {body} }}", w=floats(8, 8), **numbers, **ends
    )
    agree(made, [floats(5, 8)], [floats(0, 8)])


def test_a_branch_that_cannot_run_is_an_error_only_if_it_is_taken():
    text = """g (bool c, float[0] past, float x) => (float y) <int64 last = {-1}> { y = If(c) <
        then_branch = a () => (float t) { t = Gather(past, last) },
        else_branch = b () => (float e) { e = Neg(x) }> }"""
    run = agree(text, (np.array(False), floats(0), np.array(2, "float32")))
    with pytest.raises(ValueError, match="out of range"):
        run(np.array(True), floats(0), np.array(2, "float32"))


def test_the_counter_of_a_loop_has_the_rank_that_its_body_states():
    text = """g (float[2,3] x) => (float[2,1,3] y) <int64[1] two = {2}, bool[1] go = {1}> {
        y = Loop(two, go) <body = step (int64[1] i, bool[1] on) => (bool[1] again, float[1,3] row)
            { again = Identity(on)  row = Gather(x, i) }> }"""
    agree(text, [floats(2, 3)])
