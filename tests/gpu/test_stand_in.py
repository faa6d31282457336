"""What the stand-in catches, the machines that it can pretend to be, and the real NVRTC."""

import os
import signal

import pytest
from gpu.programs import output_of, run_program
from shared_folder import ROOT

WITH_REAL_TOOLKIT = {"LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"].split(":")[0]}

GRADIENT = """
    x = plait.Parameter([1.0, 2.0]).to("cuda:0")
    with plait.Graph():
        print(plait.grad((x * 1)[[0, 0, 1]].sum())[x].tolist())
"""


def test_it_catches_a_removed_wait():
    assert output_of(GRADIENT) == "[2.0, 1.0]"
    assert run_program(GRADIENT, STAND_IN_DROP_WAITS="1").stdout.strip() != "[2.0, 1.0]"


def test_it_catches_a_removed_wait_of_one_stream_for_another():
    source = """
        import threading
        x = plait.Parameter([1.0]).to("cuda:0")
        threading.Thread(target=lambda: print(x.item())).start()
    """
    assert output_of(source) == "1.0"
    assert output_of(source, STAND_IN_DROP_EVENT_WAITS="1") == "nan"


def test_it_catches_two_streams_that_use_one_address_in_no_order():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        x = plait.Parameter([1.0]).to("cuda:0")
        ThreadPoolExecutor().submit(x.item).result()
        print(x.item())
    """
    assert output_of(source) == "1.0"
    done = run_program(source, STAND_IN_DROP_EVENT_WAITS="1")
    assert "two streams used one address" in done.stderr


def test_it_catches_a_host_read_of_the_cards_memory():
    source = """
        import ctypes
        block = plait.memory.default_pool("cuda:0").alloc(8)
        ctypes.string_at(block.address, 1)
    """
    assert run_program(source).returncode == -signal.SIGSEGV


def test_it_catches_a_racing_gradient_write():
    one_thread = "item.stretches * extents.outer * extents.inner, 1,"
    done = run_program(
        GRADIENT, STAND_IN_REPLACE=one_thread, STAND_IN_WITH=one_thread.replace("1,", "2,")
    )
    assert "a race in scatter" in done.stderr


@pytest.mark.parametrize("capability", ["75", "80", "90"])
def test_the_real_nvrtc_compiles_every_kernel(capability):
    """The cubins cannot run here, so only their loading is checked. The loop compiles Maps."""
    source = """
        import ctypes
        x = plait.Parameter([1.0, 2.0]).to("cuda:0")
        for _ in range(130):
            with plait.Graph() as graph:
                y = plait.where(x > 0, plait.gelu(x) ** x % x, plait.tanh(plait.log(x)) // x)
                plait.dropout(y, 0.5).numpy()
        print(ctypes.CDLL("libcuda.so.1").stand_in_count(b"map_compiled") > 0)
        print("nvidia/cu13/lib/libnvrtc.so" in open("/proc/self/maps").read())
    """
    assert output_of(source, STAND_IN_CAPABILITY=capability, **WITH_REAL_TOOLKIT) == "True\nTrue"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LD_LIBRARY_PATH": ""}, "expected NVIDIA's driver, got none"),
        ({"STAND_IN_CARDS": "0"}, "no CUDA-capable device is detected"),
        ({"STAND_IN_VERSION": "12040"}, "got one for CUDA 12; install NVIDIA's driver 580"),
        ({"STAND_IN_CAPABILITY": "61"}, "compute capability 7.5 or more, got 6.1"),
        (WITH_REAL_TOOLKIT, "pip install 'plait[cuda]'"),
    ],
)
def test_a_machine_that_cannot_run_it(variables, message):
    source = """
        import sys
        sys.modules["nvidia"] = None
        plait.Graph(device="cuda:0")
    """
    last_line = run_program(source, **variables).stderr.splitlines()[-1]
    assert last_line.startswith("RuntimeError: [Graph]") and message in last_line


def test_a_full_card_falls_back_and_then_raises_with_no_weight_changed():
    source = """
        import numpy as np
        pool = plait.memory.default_pool("cuda:0")
        small, large = (plait.Parameter(np.ones(n)).to("cuda:0") for n in (10, 100_000))
        print(pool.stats().fallback == pool.stats().reserved > 0)
        optimizer = plait.optim.Adam([small, large])
        with plait.Graph():
            gradients = plait.grad(small.sum() + large.sum())
        rest = pool.alloc(pool.stats().largest_free - 100_000)
        try:
            optimizer.step(gradients)
        except MemoryError as error:
            print("no room" in str(error), {*small.tolist(), *large.tolist()}, optimizer.steps)
        rest.free()
        optimizer.step(gradients)
        print(large.numpy().max() < 1)
    """
    room = {"STAND_IN_CARD_BYTES": "0", "STAND_IN_PINNED_BYTES": str(300 << 20)}
    assert output_of(source, **room) == "True\nTrue {1.0} 0\nTrue"


def test_work_goes_on_when_the_card_fills_outside_the_pool():
    """It then has no room for larger stacks, for a compiled expression, or for cuBLAS."""
    source = """
        import os, numpy as np
        x, wide = (plait.Parameter(np.ones(shape)).to("cuda:0") for shape in [2, (512, 512)])
        os.environ["STAND_IN_FULL"] = "1"
        for _ in range(140):
            with plait.Graph():
                last = (x * 2 + 1).tolist()
        with plait.Graph():
            print(last, (x.argmax() + 1).item(), (wide @ wide)[0, 0].item())
    """
    assert output_of(source) == "[3.0, 3.0] 1 512.0"


def test_a_card_opens_after_another_package_has_loaded_nvrtc():
    source = """
        import ctypes, nvidia.cu13
        ctypes.CDLL(nvidia.cu13.__path__[0] + "/lib/libnvrtc.so.13")
        print(plait.tensor(1.0).to("cuda:0").device)
    """
    assert output_of(source, **WITH_REAL_TOOLKIT) == "cuda:0"


def test_the_benchmarks_encoder_uploads_little_more_than_its_input():
    source = """
        import ctypes, sys
        sys.path.insert(0, sys.argv[1])
        import gpu
        examples, step = gpu.on_plait("encoder", None, gpu.WIDTH, "cuda:0")
        count = ctypes.CDLL("libcuda.so.1").stand_in_count
        before = count(b"uploaded bytes")
        step(examples[:32])
        print(count(b"uploaded bytes") - before)
    """
    assert int(output_of(source, ROOT / "benchmarks/speed", STAND_IN_FREE_KERNELS="1")) < 6e6


def test_devices_keep_their_names_in_whatever_order_they_are_opened():
    source = """
        xs = [plait.tensor(1.0).to(name) for name in ("cuda:1", "cuda:0", "cuda:1")]
        print(*[f"{x.device}/{x.__dlpack_device__()[1]}" for x in xs])
    """
    assert output_of(source) == "cuda:1/1 cuda:0/0 cuda:1/1"


def test_each_rank_of_a_job_has_its_own_card_and_they_train_as_one(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import plait
from plait import cluster
layer = plait.nn.Linear(2, 1).to("cuda")
optimizer = cluster.distribute(plait.optim.SGD(layer.parameters(), lr=1))
before = layer.weight.numpy()
with plait.Graph():
    optimizer.step(plait.grad(layer(plait.tensor([1.0 + cluster.rank(), 0.0])).sum()))
print(layer.weight.device, (before - layer.weight.numpy()).round(3).ravel().tolist())
""")
    lines = output_of("from plait.cli import main; main()", "run", "-n", "2", script).splitlines()
    assert sorted(line[line.index("cuda") :] for line in lines if "cuda" in line) == [
        "cuda:0 [1.5, 0.0]",
        "cuda:1 [1.5, 0.0]",
    ]
