/* Pins the rows of a GPU's open batches in the shard, when the host is about to remove rows. */
#pragma once

#include "tbe/cuda/host/state.h"

status pins_take(device_engine *self);
void pins_release(device_batch *batch);

/* Tells the GPU which of a batch's rows have been erased since its forward. */
status pins_report_erasures(device_engine *self, device_batch *batch);
