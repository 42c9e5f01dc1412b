"""A small graph for each of ONNX's ops, with dynamic sizes.

A case is `inputs -> nodes`. Its outputs are the values named `y`, `y1` and so on. An input is float
unless it has a type, and a word in `<...>` picks its values from `test_onnx_ops.VALUES`.

A size in upper case is never 0: there ONNX Runtime gives stale memory or a shape against the
specification, or we give an error for its empty result. A case that ends in `FINITE` gets no NaN.
"""

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shape Shrink Sigmoid
Sign Sin Sinh Size Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Transpose Flatten NonZero Softmax
LogSoftmax Hardmax LpNormalization Trilu EyeLike Dropout""".split()
BINARY = """Add Sub Mul Div Pow Equal Less LessOrEqual Greater GreaterOrEqual Max Min Sum Mean
Mod<fmod=1>""".split()
INTEGER = "Add Sub Mul Div Mod Max Min BitwiseAnd BitwiseOr BitwiseXor".split()
REDUCTIONS = "Sum Prod Mean Max Min L1 L2 SumSquare LogSum LogSumExp".split()
FINITE = " # finite"
IMAGE = "x[n,2,h,w]"
RECURRENT = "x[T,n,2] w[2,{0},2] r[2,{0},2] b[2,{1}]"
QUANTISED = "s[]<scale> z:uint8[]"


def constant(name, values, dtype="int64"):
    shape = f"[{len(values)}]" if isinstance(values, list) else ""
    listed = ", ".join(map(str, values if isinstance(values, list) else [values]))
    return f"{name} = Constant<value = {dtype}{shape} {{{listed}}}>()"


LENGTHS = """qkv = Concat<axis=2>(q, k, v) new = Shape<start=1, end=2>(q) old = Shape<start=2, end=3>(p)
both = Add(new, old) ends = Cast<to=6>(both) total = Squeeze(ends) one = Sign(ends) last = Sub(ends, one)"""
CASES = [
    *(f"x[a,b] -> y = {op}(x)" for op in UNARY),
    *(f"x[a,2] z[b,1] -> y = {op}(x, z)" for op in BINARY),
    *(f"x:int32[a,2] z:int32[b,1]<nonzero> -> y = {op}(x, z)" for op in INTEGER),
    *(f"x:bool[a,2] z:bool[b,1] -> n = Not(x) y = {op}(n, z)" for op in ("And", "Or", "Xor")),
    *(
        f"x[a,b] -> {constant('k', [1])} y = Reduce{op}(x, k) y1 = Reduce{op}(x)"
        for op in REDUCTIONS
    ),
    f"x[a,0] -> {constant('k', [1])} y = ReduceMean(x, k)",
    f"x:int32[a,b] -> {constant('k', [1])} y = ReduceMean(x, k) y1 = ReduceMax(x, k) y2 = ReduceL2(x, k)",
    "x[a,b] -> y = ArgMax<axis=1>(x) y1 = ArgMin<axis=0, select_last_index=1>(x)",
    f"x[a,b] -> {constant('k', 1)} y = CumSum(x, k) y1 = CumSum<exclusive=1, reverse=1>(x, k)",
    'x:uint8[a] z:uint8[b]<small> -> y = BitShift<direction="LEFT">(x, z) y1 = BitwiseNot(x)',
    "c:bool[a,1] x[b,2] z[c,1] -> y = Where(c, x, z)",
    "x[a,b] l[] h[] -> y = Clip(x, l, h)",
    "x[a,b] s[c] -> y = PRelu(x, s)",
    *(f"x[a]<large> -> y = Cast<to={code}>(x)" for code in (2, 3, 4, 5, 6, 7, 9, 10)),
    "x:double[a]<large> z:int16[1] -> y = CastLike(x, z)",
    # Products
    "x[a,m,k] w[b,k,2] -> y = MatMul(x, w)",
    "x[m,k] w[2,k] c[b,1] -> y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, c)",
    'x[A,3,K] w[B,C,2] -> y = Einsum<equation="bij,bjk->bik">(x, w)',
    'x[A,2,k] w[B,k] -> y = Einsum<equation="...ij,...j">(x, w)',
    'x[a,a,b] -> y = Einsum<equation="iij->j">(x) y1 = Einsum<equation="iij->ji">(x)',
    'x[a,b] z[b,c] w[c] -> y = Einsum<equation="ab,bc,c->a">(x, z, w)',
    'x:int64[a] z:int64[b] -> y = Einsum<equation="j,i">(x, z)',
    # Layout
    "x[a,b] z[c,b] -> y = Concat<axis=0>(x, z)",
    "x[a,b] -> y, y1 = Split<axis=1, num_outputs=2>(x)",
    f"x[a,b] -> {constant('s', [0, -1, 1])} y = Reshape(x, s)",
    "x[a,b] z[b,a] -> s = Shape(z) y = Reshape(x, s) y1 = Reshape<allowzero=1>(x, s)",
    f"x[a,b] -> {constant('k', [1])} u = Unsqueeze(x, k) y = Squeeze(u, k)",
    "x[a,1] z[b,c] -> s = Shape(z) y = Expand(x, s) y1 = Tile(x, s) y2 = ConstantOfShape(s)",
    f"x[a,b] -> {constant('s', [1, -1])} {constant('e', [9, -9])} {constant('k', [0, 1])} "
    f"{constant('t', [2, -1])} y = Slice(x, s, e, k, t)",
    *(
        f'x[a,b] -> {constant("p", [0, 1, 0, 2])} y = Pad<mode="{mode}">(x, p)'
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    f"x[a] -> n = Size(x) {constant('o', 1)} {constant('t', 2)} y = Range(o, n, t)",
    'x[n,8,h,w] -> y = DepthToSpace<blocksize=2>(x) y1 = DepthToSpace<blocksize=2, mode="CRD">(x)',
    "x[n,c,4,w] -> d = Concat<axis=3>(x, x) y = SpaceToDepth<blocksize=2>(d)",
    f"x[a,b] -> {constant('s', [2, 2])} y = CenterCropPad(x, s)",
    f"x[3,b] -> s = SplitToSequence(x) {constant('i', 1)} e = SequenceErase(s, i) "
    "y = ConcatFromSequence<axis=1>(e) t = SequenceInsert(e, x) y1 = SequenceAt(t, i) "
    "y2 = SequenceLength(t)",
    # Indexing
    "x[a,b] i:int64[c]<index> -> y = Gather<axis=1>(x, i)",
    "x[a,b] i:int64[a,c]<index> -> y = GatherElements<axis=1>(x, i)",
    "x[a,b] i:int64[a,c,1]<index> -> y = GatherND<batch_dims=1>(x, i)",
    'x[a,b] i:int64[a,c]<index> u[a,c] -> y = ScatterElements<axis=1, reduction="add">(x, i, u)',
    'x[a,b] i:int64[c,1]<index> u[c,b] -> y = ScatterND<reduction="mul">(x, i, u)',
    f"i:int64[a,b]<index> v[2] -> {constant('d', 3)} y = OneHot<axis=1>(i, d, v)",
    "x[a,b] c:bool[c] -> y = Compress<axis=1>(x, c) y1 = Compress(x, c)",
    "x[t,n] l:int64[n]<one> -> y = ReverseSequence(x, l)",
    f"x[a,b] -> {constant('k', [1])} y, y1 = TopK(x, k)",
    "x:int64[a]<small> -> y, y1, y2, y3 = Unique(x)",
    f"b[1,n,4]<box> s[1,c,n] -> {constant('k', [3])} {constant('o', [0.3], 'float')} "
    "y = NonMaxSuppression(b, s, k, o)" + FINITE,
    # Norms
    "x[a,b] s[b] c[b] -> y, y1, y2 = LayerNormalization(x, s, c)",
    "x[a,4] s[4] -> y = LayerNormalization(x, s) y1 = SimplifiedLayerNormalization(x, s)",
    f"{IMAGE} s[2] b[2] -> y = InstanceNormalization(x, s, b)",
    f"{IMAGE} s[2] b[2] m[2] v[2]<scale> -> y = BatchNormalization(x, s, b, m, v)",
    "x[n,4,h] s[4] b[4] -> y = GroupNormalization<num_groups=2>(x, s, b)",
    "x[n,C,h,2] -> y = LRN<size=3>(x)",
    # Windows
    f"{IMAGE} k[3,2,3,3] b[3] -> y = Conv<pads=[1,1,1,1], strides=[2,1]>(x, k, b)",
    f'{IMAGE} k[2,1,2,3] -> y = Conv<auto_pad="SAME_LOWER", group=2>(x, k)',
    f"{IMAGE} k[2,3,3,2] -> y = ConvTranspose<strides=[2,2], pads=[1,0,0,0]>(x, k)",
    f"{IMAGE} k[2,1,3,2] b[2] -> y = ConvTranspose<strides=[2,3], dilations=[3,2], group=2, "
    "output_padding=[1,0]>(x, k, b)",
    "x[n,2,h] k[2,2,5] -> y = ConvTranspose<strides=[4], dilations=[2]>(x, k)",
    f"{IMAGE} -> y, y1 = MaxPool<kernel_shape=[2,2], pads=[1,0,0,1], strides=[2,2], ceil_mode=1>(x)"
    + FINITE,
    "x[n,2,H,W] -> y = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,1]>(x)",
    "x[n,2,H,W] -> y = LpPool<kernel_shape=[2,1], pads=[1,0,0,0]>(x)",
    f"{IMAGE} -> y = GlobalAveragePool(x) y1 = GlobalMaxPool(x)",
    f"{IMAGE} -> y = GlobalLpPool(x)",
    "x[n,1,4,4] -> p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) "
    "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)" + FINITE,
    f"x[n,4,4] -> {constant('i', [3, 3])} {constant('b', [2, 2])} y = Col2Im(x, i, b)",
    # Sampling
    *(
        f"{IMAGE} -> {constant('s', [1, 1, 1.5, 0.6], 'float')} {constant('t', [1, 1, 1.1, 1], 'float')} "
        f'y = Resize<mode="{mode}">(x, , s) y1 = Resize<mode="{mode}">(x, , t)'
        for mode in ("nearest", "linear", "cubic")
    ),
    *(
        f"{IMAGE} -> {constant('s', [3, 1])} "
        f'y = Resize<mode="linear", axes=[2,3], coordinate_transformation_mode="{mode}">(x, , , s)'
        for mode in ("align_corners", "pytorch_half_pixel", "asymmetric")
    ),
    *(
        f'x[1,2,H,W] g[1,a,9,2] -> y = GridSample<mode="{mode}", padding_mode="{padding}", '
        f"align_corners={aligns}>(x, g)"
        for mode in ("linear", "nearest", "cubic")
        for padding, aligns in [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]
    ),
    'x[1,2,D,H,2] g[1,a,2,3,3] -> y = GridSample<padding_mode="border">(x, g)',
    "t[N,2,3] z[N,1,H,3] -> s = Shape(z) y = AffineGrid(t, s)",
    *(
        f"x[1,2,H,W] b[r,4]<box> i:int64[r]<zero> -> y = RoiAlign<output_height=2, output_width=3, "
        f'sampling_ratio={ratio}, coordinate_transformation_mode="{mode}">(x, b, i)'
        for ratio in (0, 2)
        for mode in ("half_pixel", "output_half_pixel")
    ),
    "x[1,2,h,w] b[r,4]<box> i[r,1]<zero> -> c = Concat<axis=1>(i, b) y = MaxRoiPool<pooled_shape=[2,2]>(x, c)"
    + FINITE,
    "x[n,T,1] -> y = DFT(x) y1 = DFT<onesided=1>(x)" + FINITE,
    f"x[n,t,1] w[2] -> {constant('s', 1)} y = STFT(x, s, w)" + FINITE,
    # Recurrence and control
    RECURRENT.format(2, 4)
    + ' -> y, y1 = RNN<hidden_size=2, direction="bidirectional">(x, w, r, b)',
    RECURRENT.format(6, 12)
    + ' -> y, y1 = GRU<hidden_size=2, direction="bidirectional">(x, w, r, b)',
    RECURRENT.format(8, 16)
    + ' -> y, y1, y2 = LSTM<hidden_size=2, direction="bidirectional">(x, w, r, b)',
    "x[2] z[t] -> m = Size(z) y, y1 = Loop<body = b (int64 i, bool c, float[2] s) => "
    "(bool c2, float[2] s2, float[2] o) { c2 = Identity(c) s2 = Add(s, s) o = Neg(s) }>(m, , x)",
    "x[n] z[t,n] -> y, y1 = Scan<num_scan_inputs=1, body = b (float[n] s, float[n] e) => "
    "(float[n] s2, float[n] o) { s2 = Add(s, e) o = Neg(s2) }>(x, z)",
    "x[a] z[b] c:bool[] -> y = If<then_branch = t () => (float[?] p) { p = Neg(x) }, "
    "else_branch = e () => (float[?] q) { q = Abs(z) }>(c)",
    # Quantisation
    f"x[a,b] {QUANTISED} -> y = QuantizeLinear(x, s, z) y1 = DequantizeLinear(y, s, z)",
    "x[a,b] s[b]<scale> z:int8[b] -> y = QuantizeLinear(x, s, z) y1 = DequantizeLinear(y, s, z)",
    "x[a,b] -> y, y1, y2 = DynamicQuantizeLinear(x)" + FINITE,
    "x:uint8[m,k] w:uint8[k,n] z:uint8[] -> y = MatMulInteger(x, w, z, z)",
    f"x:uint8[m,K] w:uint8[K,n] {QUANTISED} t[]<hundreds> -> y = QLinearMatMul(x, s, z, w, s, z, t, z)",
    "x:uint8[n,2,h,w] k:uint8[2,2,2,1] z:uint8[] -> y = ConvInteger<pads=[1,0,0,0]>(x, k, z, z)",
    f"x:uint8[n,2,h,w] k:uint8[2,2,1,1] {QUANTISED} t[]<hundreds> -> y = QLinearConv(x, s, z, k, s, z, t, z)",
    # ONNX Runtime's own
    "x[a,b] c[b] -> y = com.microsoft.BiasGelu(x, c) y1 = com.microsoft.FastGelu(x, c) "
    "y2 = com.microsoft.FastGelu(x) y3 = com.microsoft.Gelu(x)",
    "x:int16[m,k] w:int16[k,n] -> y = com.microsoft.MatMulInteger16(x, w)",
    "x[A,t,4] s[1,t,4] g[4] c[4] -> y = com.microsoft.SkipLayerNormalization(x, s, g, c, c)",
    "i:int32[n,t]<zero> m:int32[n,t]<small> w[3,4] p[9,4] g[4] -> "
    "y, y1 = com.microsoft.EmbedLayerNormalization(i, , w, p, , g, g, m)",
    "x[n,t,4] w[4,12] b[12] m:int32[n,t]<small> -> y = com.microsoft.Attention<num_heads=2>(x, w, b, m)",
    "x[N,T,4] w[4,12] b[12] m:int32[N]<one> p[2,N,2,s,2] -> y, y1 = com.microsoft.Attention"
    "<num_heads=2, unidirectional=1>(x, w, b, m, p)" + FINITE,
    "x[2,T,4] w[4,12] b[12] m:int32[4]<small> -> "
    "y = com.microsoft.Attention<num_heads=2, mask_filter_value=-3.0>(x, w, b, m)",
    f"x:uint8[N,T,4] w:uint8[4,12] {QUANTISED} b[12] m:int32[N,T]<small> t[]<tiny> -> "
    "y = com.microsoft.QAttention<num_heads=2>(x, w, b, t, t, m, z, z)",
    "q[N,T,4] k[N,S,4] v[N,S,6] b[14] m:int32[N,S]<one> c[1,2,T,S] -> "
    "y = com.microsoft.MultiHeadAttention<num_heads=2, scale=0.3>(q, k, v, b, m, c)",
    "q[N,T,4] k[N,2,S,2] b[12] -> y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, k, b)",
    "q[N,T,4] k[N,T,4] p[N,2,S,2] -> y, y1, y2 = com.microsoft.MultiHeadAttention"
    "<num_heads=2, unidirectional=1>(q, k, k, , , , p, p)" + FINITE,
    *(
        f"q[1,T,64] k[1,T,32] v[1,T,32] p[1,2,s,16] r[1,2,s,16] c[12,8] d[12,8] -> {LENGTHS} "
        f"y, y1, y2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{how}>"
        f"({given}, p, r, last, total{tables})" + FINITE
        for given, how, tables in [
            ("q, k, v", "", ""),
            ("q, k, v", ", softcap=2.0, local_window_size=3, do_rotary=1", ", c, d"),
            ("qkv, , ", ", do_rotary=1, rotary_interleaved=1, scale=0.1", ", c, d"),
        ]
    ),
    "x[N,T,8] h[N,3,T,6] i:int64[N,T]<small> f:int64[1]<small> c[9,2] s[9,2] -> "
    "y = com.microsoft.RotaryEmbedding(x, i, c, s) y1 = com.microsoft.RotaryEmbedding"
    "<interleaved=1, rotary_embedding_dim=4, num_heads=3>(h, f, c, s)",
    "x[A,T,4] s[A,T,4] g[4] -> y, , , y1 = com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, g)",
    f"i:int32[N,T]<small> w:uint8[3,4] p:uint8[9,4] g:uint8[4] {QUANTISED} -> y, y1 = com.microsoft."
    "QEmbedLayerNormalization(i, i, w, p, w, g, g, i, s, s, s, s, s, z, z, z, z, z)",
    "x[a,b] -> y = com.microsoft.QuickGelu(x) y1 = com.microsoft.ScaledSiLU<alpha=0.5>(x)",
    "x[A,B,K] w[B,K,N] v[N,K] -> y1 = com.microsoft.TransposeMatMul<transB=1>(x, v) "
    "y = com.microsoft.FusedMatMul<alpha=0.5, transBatchA=1>(x, w)",
    *(
        f"x[N,2,H,3] k[2,2,1,1] b[2] -> y = com.microsoft.FusedConv<activation={name}>(x, k, b, x)"
        + FINITE
        for name in (
            '"Relu"',
            '"Clip", activation_params=[-0.5, 1.0]',
            '"HardSigmoid", activation_params=[0.3, 0.4]',
        )
    ),
    "x[M,K] w[N,K] b[N] -> "
    + " ".join(
        f'y{at} = com.microsoft.FusedGemm<transB=1, activation="{name}"{how}>(x, w, b)'
        for at, (name, how) in enumerate(
            [
                *((each, "") for each in ("Sigmoid", "Softplus", "Softsign", "Tanh")),
                *(
                    (each, ", activation_alpha=0.3")
                    for each in ("Elu", "LeakyRelu", "ThresholdedRelu")
                ),
                ("Selu", ", activation_alpha=0.3, activation_gamma=1.5"),
            ]
        )
    )
    + FINITE,
    f"x[M,K] a:uint8[M,K] w:uint8[K,N] c[N] u:uint8[N] {QUANTISED} -> "
    "y = com.microsoft.DynamicQuantizeMatMul(x, w, c, u, c) "
    "y1 = com.microsoft.MatMulIntegerToFloat(a, w, s, c, z, z, c)" + FINITE,
    f"x:uint8[M,K] w:uint8[N,K] c:int32[N] {QUANTISED} t[]<hundreds> -> "
    "y = com.microsoft.QGemm<transB=1, alpha=0.5>(x, s, z, w, s, z, c, t, z) "
    "y1 = com.microsoft.QGemm<transB=1>(x, s, z, w, s, z)",
    *(
        f"x:{dtype}[A,B] w:{dtype}[B] c:bool[A,1] s[]<scale> t[]<scale> u[]<tiny> z:{dtype}[] -> "
        "y = com.microsoft.QLinearAdd(x, s, z, w, t, z, s, z) "
        "y1 = com.microsoft.QLinearMul(x, u, z, w, t, z, s, z) "
        "y2 = com.microsoft.QLinearSigmoid(x, s, z, u, z) "
        "y3 = com.microsoft.QLinearLeakyRelu<alpha=0.3>(x, s, z, t, z) "
        "y4 = com.microsoft.QLinearSoftmax<opset=13, axis=0>(x, u, z, u, z) "
        "y5 = com.microsoft.QLinearConcat<axis=1>(t, z, x, s, z, x, t, z) "
        "y6 = com.microsoft.QLinearWhere(c, x, s, z, w, u, z, t, z)"
        for dtype in ("uint8", "int8")
    ),
    *(
        f"x:uint8[N,4,4,4] k:uint8[2,4,2,1] {QUANTISED} t[]<scale> u[]<hundreds> v[B] -> "
        f"y = com.microsoft.QLinearGlobalAveragePool<channels_last={last}>(x, s, z, t, z) "
        f"y1 = com.microsoft.QLinearAveragePool<channels_last={last}, kernel_shape=[2,3], "
        "pads=[1,0,0,1]>(x, s, z, t, z) y2 = com.microsoft.NhwcMaxPool<kernel_shape=[2,1]>(x) "
        f"y3 = com.microsoft.QLinearConv<channels_last={last}>(x, s, z, k, s, z, u, z)"
        for last in (0, 1)
    ),
    "x[T,1,3] w:uint8[2,3,8] r:uint8[2,2,8] b[2,16] s[2]<tiny> t[2,8]<tiny> z:uint8[2]<one> "
    "u:uint8[2,8]<one> v[B] -> y, y1, y2 = com.microsoft.DynamicQuantizeLSTM"
    '<hidden_size=2, direction="bidirectional">(x, w, r, b, , , , , s, z, t, u)' + FINITE,
    *(
        f"x[M,5] w:uint8[18] s[3] v[B] -> y = com.microsoft.MatMulBnb4"
        f"<K=5, N=7, block_size=16, quant_type={kind}>(x, w, s)"
        for kind in (0, 1)
    ),
    "w:uint8[5,24] i:int64[A,B]<index> s[5,3] z:uint8[5,2] t[5,2] -> "
    "y = com.microsoft.GatherBlockQuantized<block_size=16>(w, i, s, z) "
    "y1 = com.microsoft.GatherBlockQuantized<block_size=16, bits=8>(w, i, t)",
]
