"""The whole process's resident memory, each time in a process of its own."""

from concurrency import on_linux, run_script, unsanitized

pytestmark = [on_linux, unsanitized]

RESIDENT = """
        import os
        def resident():
            with open("/proc/self/statm") as figures:
                return int(figures.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
"""


def test_importing_takes_little_and_reserves_nothing():
    output = run_script(f"""{RESIDENT}
        import numpy
        before = resident()
        import plait
        print(resident() - before)
        assert plait.memory.default_pool().stats().reserved == 0
    """)
    assert float(output) < 15


def test_it_is_flat_over_100_000_graphs_of_varying_size():
    output = run_script(f"""{RESIDENT}
        import random, numpy, plait
        weights = plait.Parameter(numpy.ones((400, 16)))
        optimizer, draw = plait.optim.Adam([weights]), random.Random(0)
        for number in range(100_000):
            if number == 10_000:
                warm = resident()
            trains = number % 10 == 0
            with plait.Graph(grad=trains):
                x = plait.take(weights, list(range(draw.randint(1, 30))), 0)
                for _ in range(int(draw.paretovariate(1)) % 200):
                    x = plait.tanh(x)
                loss = x.sum()
                optimizer.step(plait.grad(loss)) if trains else loss.item()
        print(resident() - warm)
    """)
    assert float(output) < 1  # A leak of 12 bytes a graph would show.


def test_trim_gives_resident_memory_back():
    run_script(f"""{RESIDENT}
        import plait
        before = resident()
        with plait.Graph() as graph:
            values = [plait.ones(1_000_000)]
            for _ in range(40):
                values.append(values[-1] + 1)
            assert values[-1][0].item() == 41 and resident() > before + 150
        del values, graph
        plait.memory.default_pool().trim()
        assert resident() < before + 15
    """)
