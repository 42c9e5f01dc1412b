import pytest
import tvm

from relax_cse import Reason
from relax_cse.analysis.kernels import is_pure_intrinsic, kernel_facts, kernel_may_trap
from relax_cse.analysis.scalars import is_opaque
from tests.support.script import check_kept, check_lines, module

KERNEL = """
    @T.prim_func(private=True, s_tir=True)
    def kernel(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
        {}
"""


@pytest.mark.parametrize(
    ("body", "writes", "barrier"),
    [
        ("B[0] = T.exp(A[0])", (1,), None),
        ("A[0] = B[0]; B[0] = 0", (0, 1), None),
        ('C = T.alloc_buffer((4,), "float32"); C[0] = A[0]; B[0] = C[0]', (1,), None),
        ('C = T.decl_buffer((4,), "float32", data=A.data); C[0] = B[0]', (0,), None),
        (
            'with T.sblock("b"):\n            C = T.match_buffer(A[0:2], (2,)); C[0] = B[0]',
            (0,),
            None,
        ),
        ('B[0] = T.call_extern("float32", "f", A[0])', (1,), Reason.UNKNOWN),
        ('B[0] = T.call_pure_extern("float32", "f", A[0])', (1,), Reason.UNKNOWN),
        ('T.call_extern("int32", "f", T.address_of(A[1]))', (0,), Reason.UNKNOWN),
        ('T.call_extern("int32", "f", B.access_ptr("w"))', (1,), Reason.UNKNOWN),
        ('p = A.data; T.call_extern("int32", "f", p)', (0,), Reason.UNKNOWN),
        ('T.call_packed("tvm.contrib.sort.sort", A.data, B.data, 0, True)', (1,), None),
        ('T.call_packed("tvm.contrib.random.normal", 0, 1, B.data)', (1,), Reason.RANDOM),
        ('T.tvm_storage_sync("shared"); B[0] = A[0]', (1,), None),
    ],
)
def test_facts_come_from_the_body(body, writes, barrier):
    facts = kernel_facts(module(KERNEL.format(body))["kernel"])
    assert (facts.writes, facts.barrier) == (writes, barrier)


def test_kernel_that_writes_to_its_input_is_not_taken_on_trust():
    caller = """
    def main(x: V):
        a = R.exp(x)
        c = R.call_tir(Module.kernel, (x,), out_ty=V)
        b = R.exp(x)  #> b = a
        return (b, c)  #> return (a, c)
    """
    check_kept(KERNEL.format("A[0] = 0; B[0] = 0") + caller, Reason.OPERAND_WRITTEN)
    check_lines(KERNEL.format("B[0] = A[0]") + caller)


@pytest.mark.parametrize(
    "body",
    [
        'p = A.data; C = T.decl_buffer((4,), "float32", data=p); C[0] = B[0]',
        "T.tvm_fill_fragment(A.data, 16, 16, 16, 0, T.float32(0))",
    ],
)
def test_write_by_a_longer_road(body):
    assert kernel_facts(module(KERNEL.format(body))["kernel"]).writes == (0,)


INDEX = 'T.Cast("int32", A[0])'


@pytest.mark.parametrize(
    "body",
    [
        "while A[0] > B[0]: B[0] = B[0] + A[1]",
        f"index = T.bind({INDEX}); B[index] = A[0]",
        'assert A[0] > B[0], "no"',
        f"B[{INDEX}] = A[0]",
        f"for i in range({INDEX}): B[0] = A[0]",
        f'with T.sblock("b"): v = T.axis.spatial(4, {INDEX}); B[v] = A[0]',
    ],
)
def test_kernel_whose_data_steers_it_may_trap(body):
    assert kernel_may_trap(module(KERNEL.format(body))["kernel"])


def test_intrinsic_is_pure_only_if_tvm_says_so():
    tvm.ir.register_op_attr("tirx.test_undescribed", "TScriptPrinterName", "undescribed")
    names = "exp", "tvm_storage_sync", "test_undescribed"
    found = [is_pure_intrinsic(tvm.ir.Op.get(f"tirx.{name}")) for name in names]
    assert found == [True, False, False]


def test_load_from_memory_may_give_a_new_value_each_time():
    assert is_opaque(tvm.tirx.decl_buffer((4,), "int64")[0])
