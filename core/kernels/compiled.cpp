// Built once for each instruction set, with PLAIT_TABLE, PLAIT_NAME and PLAIT_LANES defined.
#include "kernels/binary.h"
#include "kernels/cells.h"
#include "kernels/product.h"
#include "kernels/random.h"
#include "kernels/softmax.h"
#include "kernels/sums.h"
#include "kernels/unary.h"
#include "kernels/updates.h"

namespace plait {

extern constinit const Kernels PLAIT_TABLE = {
    .instruction_set = PLAIT_NAME,
    .unary = unary_kernels,
    .binary = binary_kernels,
    .updates = update_kernels,
    .pour = pour,
    .sum = sum,
    .sum_squares = sum_squares,
    .panel_width = panel_width,
    .pack = pack,
    .multiply = multiply,
    .logsumexp = logsumexp,
    .softmax = softmax,
    .log_softmax = log_softmax,
    .softmax_backward = softmax_backward,
    .pour_exp = pour_exp,
    .lstm = lstm,
    .lstm_backward = lstm_backward,
    .tree = tree,
    .tree_backward = tree_backward,
    .forget = forget,
    .forget_backward = forget_backward,
    .gru = gru,
    .gru_backward = gru_backward,
    .uniform = uniform,
    .dropout = dropout,
};

}  // namespace plait
