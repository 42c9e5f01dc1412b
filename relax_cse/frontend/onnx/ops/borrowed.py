"""TVM's own converters, for the ops that they get right. They are given tensors of known shape."""

from typing import Any

from tvm.relax.frontend.onnx import onnx_frontend

from relax_cse.frontend.onnx.registry import MICROSOFT, Node, converts
from relax_cse.frontend.tensors import indexing
from relax_cse.frontend.tensors.arithmetic import wide
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.tensor import Tensor, constant, emit
from relax_cse.support.errors import Refusal


def _borrowed(op: str, node: Node, inputs: Any, attributes: dict[str, Any]) -> Tensor:
    builder = current()
    converter = getattr(onnx_frontend, op).get_converter(node.version)
    given = onnx_frontend.onnx_input(None if x is None else wide(x).expr for x in inputs)
    raw = {name: v.encode() if isinstance(v, str) else v for name, v in attributes.items()}
    result = emit(builder.borrow(lambda: converter(builder.tvm, given, raw, [{}, {}])))
    return result.astype(inputs[0].dtype) if result.is_float else result


def _borrow(op: str, honoured: str = "", domain: str = "") -> None:
    """`honoured` lists the attributes that TVM's converter has been found to obey."""

    @converts(op, domain)
    def converter(*inputs: Tensor, node: Node, **attributes: Any) -> Tensor:
        if ignored := sorted(attributes.keys() - honoured.split()):
            raise Refusal(f"its attribute {ignored[0]} is not supported")
        return _borrowed(op, node, inputs, attributes)


_borrow("DepthToSpace", "blocksize mode")
_borrow("Einsum", "equation")
_borrow("GridSample", "align_corners mode padding_mode")
_borrow("Softplus")
_borrow("Softsign")
_borrow("BiasGelu", domain=MICROSOFT)
_borrow("FastGelu", domain=MICROSOFT)
_borrow("MatMulInteger16", domain=MICROSOFT)


@converts("RoiAlign")
def _roi_align(x: Tensor, boxes: Tensor, images: Tensor, *, node: Node, **how: Any) -> Tensor:
    """TVM takes the maximum of interpolated values, and ONNX that of their terms."""
    option("mode", how["mode"], {"avg": None})
    images = indexing.checked(images, x.shape[0], from_end=False)
    return _borrowed("RoiAlign", node, [x, boxes, images], how)


@converts("MaxRoiPool")
def _max_roi_pool(x: Tensor, boxes: Tensor, *, node: Node, **how: Any) -> Tensor:
    indexing.checked(indexing.take(boxes, constant(0), 1), x.shape[0], from_end=False)
    return _borrowed("MaxRoiPool", node, [x, boxes], how)
