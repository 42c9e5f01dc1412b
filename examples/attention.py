"""Two heads of attention, with the redundancy that an exporter leaves behind.

relax-cse optimize examples/attention.py --check
"""

from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(
        x: R.Tensor((1, 64, 128), "float32"),
        wq: R.Tensor((128, 128), "float32"),
        wk: R.Tensor((128, 128), "float32"),
        wv: R.Tensor((128, 128), "float32"),
    ):
        with R.dataflow():
            x_q = R.reshape(x, (64, 128))
            q = R.matmul(x_q, wq)
            q_batched = R.reshape(q, (1, 64, 128))
            q_split = R.reshape(q_batched, (64, 2, 64))
            q_heads = R.permute_dims(q_split, [1, 0, 2])

            x_k = R.reshape(x, (64, 128))
            k = R.matmul(x_k, wk)
            k_split = R.reshape(k, (64, 2, 64))
            k_heads = R.permute_dims(k_split, [1, 0, 2])
            k_turned = R.permute_dims(k_heads, [0, 2, 1])

            x_v = R.reshape(x, (64, 128))
            v = R.matmul(x_v, wv)
            v_split = R.reshape(v, (64, 2, 64))
            v_heads = R.permute_dims(v_split, [1, 0, 2])

            scale = R.rsqrt(R.const(64.0))
            q_wide = R.broadcast_to(q_heads, (2, 64, 64))
            scores = R.matmul(q_wide, k_turned)
            scaled = R.multiply(scores, scale)
            weights = R.nn.softmax(scaled, axis=-1)
            undropped = R.multiply(weights, R.const(1.0))
            mixed = R.matmul(undropped, v_heads)

            # The model also returns its attention weights and its keys, and works them out again.
            scores_again = R.matmul(q_heads, k_turned)
            scaled_again = R.multiply(scale, scores_again)
            weights_again = R.nn.softmax(scaled_again, axis=2)
            mean_weights = R.mean(weights_again, axis=0)
            cached_keys = R.tanh(k)
            shown_keys = R.tanh(k)
            R.output(mixed, mean_weights, cached_keys, shown_keys)
        return (mixed, mean_weights, cached_keys, shown_keys)
