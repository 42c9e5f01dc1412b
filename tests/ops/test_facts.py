import pytest
import tvm
import tvm_ffi
from tvm import relax

from relax_cse import Reason, declare
from relax_cse.ops import facts
from tests.support.script import apply, check_kept, check_lines

OUR_OP = "tests.scale"


def test_every_op_of_relax_is_described():
    ops = {name for name in tvm.ir.Op.list_op_names() if name.startswith("relax.")}
    assert {name for name in ops if facts.lookup(name) is None} == set(facts.CONVENTIONS)


def test_every_name_in_the_table_exists():
    known = {*tvm.ir.Op.list_op_names(), *tvm_ffi.registry.list_global_func_names()}
    assert set(facts._TABLE) - known == set()


PACKED = """
    def main(x: V, y: V):
        a = R.call_pure_packed("ours", x, y, ty_args=V)
        b = R.call_pure_packed("ours", {}, ty_args=V)  #> b = a
        return (a, b)  #> return (a, a)
"""


def test_packed_function_merges_once_declared():
    check_kept(PACKED.format("x, y"), Reason.UNKNOWN)
    declare("ours", deterministic=False)
    check_kept(PACKED.format("x, y"), Reason.STATEFUL)
    declare("ours", deterministic=True)
    check_lines(PACKED.format("x, y"))
    check_kept(PACKED.format("x, y"), Reason.EXEMPT, exempt=["ours"])


def test_declared_commutative():
    declare("ours", deterministic=True)
    check_kept(PACKED.format("y, x"))
    declare("ours", deterministic=True, commutative=True)
    check_lines(PACKED.format("y, x"))


AROUND = """
    @R.function(pure=False)
    def main(x: V):
        t = R.negative(x)
        u = R.sin(x)
        a = R.exp(t)
        {}
        b = R.exp(t)  #> b = a
        return b  #> return a
"""


def test_declared_writes():
    source = AROUND.format('R.call_packed("ours", t, u)')
    check_kept(source, Reason.OPERAND_WRITTEN)
    declare("ours", deterministic=False, writes=[-1])
    check_lines(source)
    declare("ours", deterministic=False, writes=[0])
    check_kept(source, Reason.OPERAND_WRITTEN)


def test_declared_aliases():
    source = AROUND.format('v = R.call_pure_packed("ours", t, u, ty_args=V); w = bump(v)')
    declare("ours", deterministic=True, aliases=[1])
    check_lines(source)
    declare("ours", deterministic=True, aliases=[0])
    check_kept(source, Reason.OPERAND_WRITTEN)


def test_destination_counts_as_written_though_the_declaration_omits_it():
    declare("ours", deterministic=True)
    source = AROUND.format('R.call_packed("ours", x, t)')
    check_lines(source)
    allocation = 'R.builtin.alloc_tensor(R.shape([4]), "float32", 0)'
    check_kept(source.replace("R.negative(x)", allocation), Reason.OPERAND_WRITTEN)


def test_declared_op_keeps_its_axes_and_its_hazards():
    declare("relax.take", deterministic=True)
    check_lines("""
        def main(x: V, i: INTS):
            a = R.take(x, i, axis=0)
            b = R.take(x, i, axis=-1)  #> b = a
            return (a, b)  #> return (a, a)
    """)
    assert facts.lookup("relax.take").indexes


def test_custom_op_merges_once_declared():
    tvm.ir.register_op_attr(OUR_OP, "FPurity", True)
    tvm.ir.register_op_attr(OUR_OP, "FInferType", lambda call, _: call.args[0].ty)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output([builder.emit(relax.Call(OUR_OP, [x])) for _ in range(2)])

    assert [each.reason for each in apply(builder.get())[1]] == [Reason.UNKNOWN]
    declare(OUR_OP, deterministic=True)
    assert [each.reason for each in apply(builder.get())[1]] == [Reason.EQUAL]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("", {}, "name must be"),
        ("ours", {"deterministic": "no"}, "deterministic must be True or False"),
        ("ours", {"writes": 0}, "writes must be a list"),
        ("ours", {"aliases": ["x"]}, "aliases must be a list"),
    ],
)
def test_bad_declaration_is_refused_whole(name, options, cause):
    with pytest.raises(TypeError, match=cause):
        declare(name, **{"deterministic": True, **options})
    assert facts.lookup(name) is None
