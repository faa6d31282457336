"""One step of an LSTM, in three public pieces. The gates are input, forget, output, candidate."""

from plait.dynet._expressions.composed import composed
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.layout import alike, expect_axes
from plait.dynet._operations.elementwise import cmult, logistic, tanh
from plait.dynet._operations.linear_algebra import affine_transform
from plait.dynet._operations.random import noise
from plait.dynet._operations.selection import pick_range
from plait.dynet._operations.shapes import concatenate


def split_gates(owner: str, gates: Expression) -> list[Expression]:
    gates = expect_axes(owner, gates, 1)
    width, extra = divmod(gates._shape[1], 4)
    if extra or not width:
        raise ValueError(f"[{owner}] expected four gates of one size, got {gates.dim()}")
    return [pick_range(gates, at * width, (at + 1) * width) for at in range(4)]


@composed
def vanilla_lstm_gates(
    x_t: Expression,
    h_tm1: Expression,
    Wx: Expression,
    Wh: Expression,
    b: Expression,
    weightnoise_std: float = 0.0,
) -> Expression:
    if weightnoise_std:
        Wx, Wh, b = (noise(weights, weightnoise_std) for weights in (Wx, Wh, b))
    sums = affine_transform([b, Wx, x_t, Wh, h_tm1])
    admit, forget, emit, fresh = split_gates("vanilla_lstm_gates", sums)
    return concatenate([logistic(admit), logistic(forget + 1.0), logistic(emit), tanh(fresh)])


@composed
def vanilla_lstm_gates_concat(
    x_t: list[Expression],
    h_tm1: Expression,
    Wx: Expression,
    Wh: Expression,
    b: Expression,
    weightnoise_std: float = 0.0,
) -> Expression:
    return vanilla_lstm_gates(concatenate(x_t), h_tm1, Wx, Wh, b, weightnoise_std)


@composed
def vanilla_lstm_gates_dropout(
    x_t: Expression,
    h_tm1: Expression,
    Wx: Expression,
    Wh: Expression,
    b: Expression,
    dropout_mask_x: Expression,
    dropout_mask_h: Expression,
    weightnoise_std: float = 0.0,
) -> Expression:
    x, h = cmult(x_t, dropout_mask_x), cmult(h_tm1, dropout_mask_h)
    return vanilla_lstm_gates(x, h, Wx, Wh, b, weightnoise_std)


@composed
def vanilla_lstm_gates_dropout_concat(
    x_t: list[Expression],
    h_tm1: Expression,
    Wx: Expression,
    Wh: Expression,
    b: Expression,
    dropout_mask_x: Expression,
    dropout_mask_h: Expression,
    weightnoise_std: float = 0.0,
) -> Expression:
    return vanilla_lstm_gates_dropout(
        concatenate(x_t), h_tm1, Wx, Wh, b, dropout_mask_x, dropout_mask_h, weightnoise_std
    )


@composed
def vanilla_lstm_c(c_tm1: Expression, gates_t: Expression) -> Expression:
    admit, forget, _, fresh = split_gates("vanilla_lstm_c", gates_t)
    return cmult(admit, fresh) + cmult(*alike("vanilla_lstm_c", [forget, c_tm1]))


@composed
def vanilla_lstm_h(c_t: Expression, gates_t: Expression) -> Expression:
    emit = split_gates("vanilla_lstm_h", gates_t)[2]
    return cmult(*alike("vanilla_lstm_h", [emit, tanh(c_t)]))
