"""An LSTM's primitives, whose results are computed from each other."""

from plait.engine._gradients.elementwise import native
from plait.engine._gradients.step import Flow, Outer, Step, add_n, concat, filled, shaped
from plait.engine._tensor import Tensor

_sigmoid, _tanh = native("sigmoid"), native("tanh")


def _activations(gates: Tensor, forget_bias: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The input, forget and output gates, and the candidate."""
    width = gates.shape[-1] // 4
    i, f, o, u = (gates[..., at * width : (at + 1) * width] for at in range(4))
    return _sigmoid(i), _sigmoid(f + forget_bias.reshape(())), _sigmoid(o), _tanh(u)


def decomposed_cell(step: Step) -> list[Tensor]:
    gates, forget_bias, cell = step.operands
    i, f, o, u = _activations(gates, forget_bias)
    cell = f * cell + i * u
    return [o * _tanh(cell), cell]


def flow_into_cell(step: Step, of_state: Tensor) -> Tensor:
    """What the new state of `lstm_cell`, which has that gradient, passes on to the new cell."""
    output, squashed = _activations(*step.operands[:2])[2], _tanh(step.results[1])
    return of_state * output * (1 - squashed * squashed)


def through_steps(
    step: Step, gradients: list[Tensor | None]
) -> tuple[list[Flow | None], list[Tensor | None]]:
    """What flows into each operand of `lstm_steps`, and into each result from the others."""
    matrix, forget_bias, state, cell, *given = step.operands
    states, width = [state, *step.results[:-1]], state.shape[-1]
    matrix = shaped(matrix, (width, 4 * width))
    # The steps that the loss does not use pass nothing on.
    length = min(len(given), 1 + max(at for at, g in enumerate(gradients) if g is not None))
    saved = []
    for at in range(length):
        i, f, o, u = _activations(states[at] @ matrix + given[at], forget_bias)
        old, cell = cell, f * cell + i * u
        saved.append((i, f, o, u, old, _tanh(cell)))

    between: list[Tensor | None] = [None] * len(gradients)
    d_gates: list[Tensor] = []
    d_state = filled(state.shape, 0.0)
    d_cell = d_state if gradients[-1] is None else gradients[-1]
    for at, (i, f, o, u, old, squashed) in reversed(list(enumerate(saved))):
        between[at] = d_state
        d_state = add_n([term for term in (gradients[at], d_state) if term is not None])
        into_cell = d_state * o * (1 - squashed * squashed)
        if at == len(given) - 1:
            between[-1] = into_cell
        d_cell = d_cell + into_cell
        slopes = [u * i * (1 - i), old * f * (1 - f), squashed * o * (1 - o), i * (1 - u * u)]
        flows = d_cell, d_cell, d_state, d_cell
        d_gates.insert(0, concat([g * slope for g, slope in zip(flows, slopes, strict=True)], -1))
        d_state, d_cell = d_gates[0] @ matrix.T, d_cell * f

    sides = ([x.reshape(-1, x.shape[-1]) for x in side] for side in (states[:length], d_gates))
    d_matrix = Outer(*map(concat, sides)) if step.wanted[0] else None
    return [d_matrix, None, d_state, d_cell, *d_gates, *[None] * (len(given) - length)], between
