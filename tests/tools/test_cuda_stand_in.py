"""The stand-in has to catch what it says that it catches."""

import ctypes
import os

import numpy as np
import pytest

from tools.cuda_stand_in import control
from tools.cuda_stand_in.control import CudaError, call, create

pytestmark = pytest.mark.skipif(not control.is_active(), reason="this needs `python -m tools.cuda_stand_in`")
CARD = int(os.environ.get("CUDA_STAND_IN_CARDS", "sm_0").split(",")[0].removeprefix("sm_"))


@pytest.fixture(autouse=True)
def card():
    control.use_card()
    yield
    call("standInForgetFault", 0)


def load(body, target=75):
    """The body has the address of its thread's word in %word, and that word in %x. What it leaves in %x is stored."""
    text = f"""
        .version 8.0 .target sm_{target} .address_size 64
        .extern .shared .align 16 .b8 shared[];
        .visible .entry kernel(.param .u64 words) {{
            mov.u32 %lane, %tid.x; ld.param.u64 %base, [words]; mad.wide.u32 %word, %lane, 4, %base;
            ld.global.u32 %x, [%word]; {body} st.global.u32 [%word], %x; ret;
        }}"""
    return create("cuModuleGetFunction", create("cuModuleLoadDataEx", text.encode(), 0, None, None), b"kernel")


def on_card(values):
    address = create("cuMemAlloc_v2", values.nbytes)
    words = np.frombuffer(control.bytes_at(address, values.nbytes), values.dtype)
    words[:] = values
    return address, words


def launch(function, address, stream=0, threads=32, shared=256):
    parameter = ctypes.c_uint64(address)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(parameter))
    call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, shared, stream, pointers, None)


def run(body, values, target=75):
    address, words = on_card(values)
    launch(load(body, target), address, threads=len(values))
    call("cuStreamSynchronize", 0)
    return words


LANES = np.arange(32, dtype=np.uint32)
INCREMENT = "add.u32 %x, %x, 1;"


def test_work_runs_only_when_something_waits_for_it():
    first, second = control.new_stream(), control.new_stream()
    for is_ordered in False, True:
        address, words = on_card(LANES)
        launch(load(INCREMENT), address, first)
        if is_ordered:
            control.order(first, second)
        launch(load("shl.b32 %x, %x, 1;"), address, second)
        assert (words == LANES).all()
        call("cuStreamSynchronize", second)
        assert (words == 2 * (LANES + is_ordered)).all()


def test_freeing_does_not_wait():
    address, _ = on_card(LANES)
    launch(load(INCREMENT), address)
    call("cuMemFree_v2", address)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        call("cuStreamSynchronize", 0)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        create("cuMemAlloc_v2", 4)


@pytest.mark.parametrize("forbidden", ["allocation", "wait", "wait for all", "event from outside"])
def test_a_forbidden_call_spoils_a_capture(forbidden):
    stream = control.new_stream()
    attempts = {
        "allocation": lambda: create("cuMemAlloc_v2", 4),
        "wait": lambda: call("cuStreamSynchronize", stream),
        "wait for all": lambda: call("cuCtxSynchronize"),
        "event from outside": lambda: control.order(0, stream),
    }
    with (
        pytest.raises(CudaError, match="INVALIDATED"),
        control.Graph(stream),
        pytest.raises(CudaError, match="CAPTURE"),
    ):
        attempts[forbidden]()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("ld.global.u32 %x, [%word+4];", "ILLEGAL_ADDRESS"),
        ("st.global.u32 [%word+-4], %x;", "ILLEGAL_ADDRESS"),
        ("ld.global.u32 %x, [%word+2];", "MISALIGNED"),
        ("st.shared.u32 [shared+256], %x;", "ILLEGAL_ADDRESS"),
        ("setp.eq.u32 %p, %lane, 3; @%p bra other; bar.sync 0; ret; other: bar.sync 0;", "ILLEGAL_INSTRUCTION"),
        ("setp.eq.u32 %p, %lane, 3; @%p ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%x}, [shared];", "INSTRUCTION"),
    ],
)
def test_a_bad_kernel_faults(body, status):
    with pytest.raises(CudaError, match=status):
        run(body, LANES)


def test_a_card_refuses_what_it_lacks():
    for body, target in (INCREMENT, CARD + 1), ("cp.async.commit_group;", 75), ("wgmma.fence.sync.aligned;", 75):
        with pytest.raises(CudaError, match="INVALID_PTX"):
            load(body, target)
    function, most = load(INCREMENT), {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}.get(CARD, 99) << 10
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        launch(function, 0, shared=50 << 10)
    call("cuFuncSetAttribute", function, 8, most)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        call("cuFuncSetAttribute", function, 8, most + 1)


def test_a_missing_barrier_gives_wrong_values():
    body = "shl.b32 %at, %lane, 2; add.u32 %at, %at, shared; st.shared.u32 [%at], %x; {} xor.b32 %at, %at, 128;"
    body += "ld.shared.u32 %x, [%at];"
    values = np.arange(64, dtype=np.uint32)
    assert (run(body.format("bar.sync 0;"), values) == values ^ 32).all()
    assert (run(body.format(""), values) != values ^ 32).any()


def test_approximate_instructions_err_as_far_as_they_may():
    x = np.linspace(0.5, 30, 1024, dtype=np.float32)
    exact = np.exp2(x.astype(np.float64))
    ulps = (run("ex2.approx.f32 %x, %x;", x) - exact) / np.spacing(exact.astype(np.float32))
    assert -2 <= ulps.min() < -1.5 and 1.5 < ulps.max() <= 2
    assert (run("sqrt.approx.f32 %x, %x;", x) != np.sqrt(x)).any()
    assert (run("sqrt.rn.f32 %x, %x;", x) == np.sqrt(x)).all()


WORDS = np.random.default_rng(0).integers(0, 1 << 32, 32, np.uint32) >> LANES


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("popc.b32 %x, %x;", np.bitwise_count(WORDS)),
        ("clz.b32 %x, %x;", [32 - int(word).bit_length() for word in WORDS]),
        ("brev.b32 %x, %x;", [int(f"{word:032b}"[::-1], 2) for word in WORDS]),
        ("dp4a.s32.u32 %x, %x, %x, 0;", (WORDS.view(np.int8).astype(int) * WORDS.view(np.uint8)).reshape(32, 4).sum(1)),
        ("setp.gt.u32 %p, %lane, 27; vote.sync.ballot.b32 %x, !%p, -1;", 0x0FFFFFFF),
        ("setp.gt.u32 %p, %lane, 27; vote.sync.all.pred %p, %p, -1; selp.u32 %x, 1, 2, %p;", 2),
        ("atom.global.xor.b32 %old, [%word], 5; ld.global.u32 %x, [%word];", WORDS ^ 5),
        ("red.global.and.b32 [%word], 6; red.global.or.b32 [%word], 9; ld.global.u32 %x, [%word];", WORDS & 6 | 9),
    ],
)
def test_instructions_on_bits(body, wanted):
    assert (run(body, WORDS) == np.asarray(wanted).astype(np.uint32)).all()


@pytest.mark.skipif(CARD < 80, reason="needs sm_80")
def test_tf32_rounds_ties_away():
    x = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf])
    assert run("cvt.rna.tf32.f32 %x, %x;", x, 80).tolist() == [1 + 2**-10, -1 - 2**-10, 1, np.inf]


@pytest.mark.skipif(CARD < 80, reason="needs sm_80")
@pytest.mark.parametrize(
    ("form", "left", "right", "sums"),
    [("m16n8k8.row.col.f32.tf32.tf32.f32", "f4", "f4", "f4"), ("m16n8k32.row.col.s32.s8.u8.s32", "i1", "u1", "i4")],
)
def test_matrix_products_have_the_manuals_layouts(form, left, right, sums):
    depth, generator = 32 // np.dtype(left).itemsize, np.random.default_rng(0)
    a, b = generator.integers(-128, 128, (16, depth)).astype(left), generator.integers(0, 256, (8, depth)).astype(right)
    # By register, and then by lane. A lane's group of four picks its row, and its place there picks its word.
    registers = [a.view("u4")[rows, words] for words in (np.s_[:4], np.s_[4:]) for rows in (np.s_[:8], np.s_[8:])]
    registers += [b.view("u4")[:, :4], b.view("u4")[:, 4:]]
    address, words = on_card(np.concatenate(registers).ravel())
    body = "".join(f"ld.global.u32 %r{at}, [%word+{128 * at}];" for at in range(6))
    body += f"mma.sync.aligned.{form} {{%x, %d1, %d2, %d3}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{0, 0, 0, 0}};"
    body += "".join(f"st.global.u32 [%word+{128 * at}], %d{at};" for at in range(1, 4))
    launch(load(body, 80), address)
    call("cuStreamSynchronize", 0)
    product = a.astype(int) @ b.astype(int).T
    wanted = [product[:8, ::2], product[:8, 1::2], product[8:, ::2], product[8:, 1::2]]
    assert (words[:128].view(sums) == np.concatenate(wanted).ravel()).all()
