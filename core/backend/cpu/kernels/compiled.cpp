// Built once for each instruction set, with PLAIT_TABLE, PLAIT_NAME and PLAIT_LANES defined.
#include "backend/cpu/kernels/lines.h"
#include "backend/cpu/kernels/lstm.h"
#include "backend/cpu/kernels/map/floats.h"
#include "backend/cpu/kernels/map/integers.h"
#include "backend/cpu/kernels/normalize.h"
#include "backend/cpu/kernels/product/blocks.h"
#include "backend/cpu/kernels/updates.h"

namespace plait {

extern constinit const Kernels PLAIT_TABLE = {
    .instruction_set = PLAIT_NAME,
    .map = map,
    .map_integers = map_integers,
    .lstm_cells = lstm_cells,
    .copy_or_add = copy_or_add,
    .transpose = transpose_matrix,
    .sum = sum,
    .sum_squares = sum_squares,
    .sum_rows = sum_rows,
    .sums = sums,
    .copy = copy_blocks,
    .reduce = reduce,
    .best_by_segment = best_by_segment,
    .scan = scan,
    .first_beyond = first_beyond,
    .panel_width = panel_width,
    .pack = pack,
    .multiply = multiply,
    .normalize = normalize,
    .uniform = uniform,
    .update = EachRule<>::kernels,
};

}  // namespace plait
