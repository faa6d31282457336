import numpy as np
import plait

layer = plait.nn.Linear(64, 64)
with plait.profile() as report, plait.Graph():
    plait.grad(plait.add_n([layer(x).sum() for x in np.ones((100, 64))]))
print(report)
report.save_trace("trace.json")  # For Perfetto or chrome://tracing.
