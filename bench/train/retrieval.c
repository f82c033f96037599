#include "bench/train/retrieval.h"

#include "bench/train/model.h"
#include "kvstore/base/alloc.h"
#include "kvstore/base/arith.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* An example's own item, and its negatives. */
enum { MAX_CANDIDATES = 16 };

status retrieval_open(retrieval_model *model, size_t dim, size_t examples)
{
    model->dim = dim;
    TRY(ALLOC(model->query, dim));
    return ALLOC(model->gradient, examples * RETRIEVAL_FIELDS * dim);
}

void retrieval_close(retrieval_model *model)
{
    free(model->query);
    free(model->gradient);
}

/* Lists `own`, and then examples that are evenly spaced after it, around the batch. Leaves out
 * those with the same user or item, which are no negatives. */
static size_t list_candidates(const uint64_t *ids, size_t count, size_t own, size_t *candidates)
{
    const uint64_t *mine = ids + own * RETRIEVAL_FIELDS;
    size_t places = MIN(count, MAX_CANDIDATES), listed = 0;
    candidates[listed++] = own;
    for (size_t place = 1; place < places; place++) {
        size_t other = (own + place * count / places) % count;
        const uint64_t *theirs = ids + other * RETRIEVAL_FIELDS;
        if (theirs[USER_FIELD] != mine[USER_FIELD] && theirs[ITEM_FIELD] != mine[ITEM_FIELD])
            candidates[listed++] = other;
    }
    return listed;
}

static float *row_at(const retrieval_model *model, float *rows, size_t index, size_t field)
{
    return rows + (index * RETRIEVAL_FIELDS + field) * model->dim;
}

/* The loss is the log loss of the example's own item, plus the mean of its negatives'. */
static void predict_one(retrieval_model *model, float *rows, const size_t *candidates, size_t count,
                        float weight, float *logits)
{
    size_t dim = model->dim, own = candidates[0];
    const float *user = row_at(model, rows, own, USER_FIELD);
    const float *previous = row_at(model, rows, own, PREVIOUS_FIELD);
    float *to_user = row_at(model, model->gradient, own, USER_FIELD), *query = model->query;
    /* Keeps the spread of the logits alike at every dim. */
    float scale = 1 / sqrtf((float)dim);
    for (size_t i = 0; i < dim; i++) query[i] = user[i] + previous[i];
    for (size_t place = 0; place < count; place++) {
        const float *item = row_at(model, rows, candidates[place], ITEM_FIELD);
        float *to_item = row_at(model, model->gradient, candidates[place], ITEM_FIELD), logit = 0;
        for (size_t i = 0; i < dim; i++) logit += query[i] * item[i];
        logit *= scale;
        if (place < RETRIEVAL_LOGITS) logits[place] = logit;
        float chance = (float)probability_of(logit);
        float error = weight * scale * (place ? chance / (float)(count - 1) : chance - 1);
        for (size_t i = 0; i < dim; i++) to_user[i] += error * item[i];
        for (size_t i = 0; i < dim; i++) to_item[i] += error * query[i];
    }
    memcpy(row_at(model, model->gradient, own, PREVIOUS_FIELD), to_user, dim * sizeof *to_user);
}

void retrieval_predict(retrieval_model *model, const uint64_t *ids, size_t count, float *rows,
                       float weight, float *logits)
{
    size_t bytes = count * RETRIEVAL_FIELDS * model->dim * sizeof *rows;
    memset(model->gradient, 0, bytes);
    for (size_t own = 0; own < count; own++, logits += RETRIEVAL_LOGITS) {
        size_t candidates[MAX_CANDIDATES], listed = list_candidates(ids, count, own, candidates);
        logits[0] = logits[1] = NAN;
        if (listed > 1) predict_one(model, rows, candidates, listed, weight, logits);
    }
    memcpy(rows, model->gradient, bytes);
}
