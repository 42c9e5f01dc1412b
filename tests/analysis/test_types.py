import pytest
import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.effects import views
from relax_cse.ir.graph import PARAM, Node, Scope

V = relax.TensorType([4], "float32")
VAGUE = relax.TensorType(None, "float32", ndim=1)


def test_shapes_of_two_ranks_differ_though_one_starts_with_the_other():
    assert not types.have_equal_shapes(V, relax.TensorType([4, 4], "float32"))


@pytest.mark.parametrize(
    ("offered", "wanted"),
    [
        (relax.TupleType([V, VAGUE]), relax.TupleType([V, V])),
        (relax.TensorType(relax.Var("dims", relax.ShapeType([4])), "float32"), V),
        (relax.Var("untyped").ty, relax.AnyType()),
    ],
    ids=["one field says less", "the shape is hidden", "it is missing"],
)
def test_type_cannot_stand_for_another(offered, wanted):
    assert types.can_stand_for(wanted, wanted)
    assert not types.can_stand_for(offered, wanted)


def test_tensor_may_be_a_view_of_an_opaque_object_but_not_of_a_scalar():
    result, opaque, scalar = (
        Node(PARAM, relax.Var("p", ty), Scope(None, 0))
        for ty in (V, relax.AnyType(), tvm.ir.PrimType("int64"))
    )
    assert views.viewable(result, [opaque, scalar]) == [opaque]


def test_functions_over_much_shared_tuples_still_differ_in_purity():
    ty = V
    for _ in range(16):
        ty = relax.TupleType([ty, ty])
    assert not types.can_stand_for(relax.FuncType([], ty, False), relax.FuncType([], ty, True))
