/* A two-tower model that tells an example's item from those of other examples in its batch.
 *
 * A query is the sum of the user's row and the previous item's, and a logit is its product with an
 * item's row. Every item is a negative as often as it is chosen, so popularity predicts nothing. */
#pragma once

#include "bench/train/histories.h"

#define RETRIEVAL_RATE 0.3

/* An example's own item's, and its first negative's. */
enum { RETRIEVAL_LOGITS = 2 };

typedef struct retrieval_model {
    size_t dim;
    float *query, *gradient;
} retrieval_model;

/* For at most `examples` at a time. Zero `model` first, and close it even if this fails. */
status retrieval_open(retrieval_model *model, size_t dim, size_t examples);
void retrieval_close(retrieval_model *model);

/* `ids` and `rows` have RETRIEVAL_FIELDS for each example. Replaces the rows with the gradient of
 * `weight` times the loss. An example with no negative adds no loss, and its logits are NaN. */
void retrieval_predict(retrieval_model *model, const uint64_t *ids, size_t count, float *rows,
                       float weight, float *logits);
