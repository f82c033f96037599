#include "bench/train/model.h"

#include <math.h>
#include <string.h>

static const double BIAS_RATE = 0.1;

/* Adagrad's first step moves every element by the whole rate. To keep the logit's step small, the
 * rate falls with the number of fields, and pair_scale with the number of factors. */
double model_learning_rate(const click_model *model)
{
    return 0.4 / sqrt((double)model->fields);
}

static float pair_scale(const click_model *model)
{
    return 4 / (float)(model->dim * model->fields);
}

double probability_of(double logit)
{
    return 1 / (1 + exp(-logit));
}

float model_predict(const click_model *model, float *rows, float *sums, uint8_t label, float weight)
{
    size_t dim = model->dim;
    float *end = rows + model->fields * dim, pairs = 0;
    memset(sums, 0, dim * sizeof *sums);
    for (const float *row = rows; row < end; row += dim) {
        for (size_t i = 1; i < dim; i++) pairs += sums[i] * row[i];
        for (size_t i = 0; i < dim; i++) sums[i] += row[i];
    }
    float logit = (float)model->bias + sums[0] + pair_scale(model) * pairs;
    float error = weight * (float)(probability_of(logit) - label);
    float pair_error = error * pair_scale(model);
    for (float *row = rows; row < end; row += dim) {
        for (size_t i = 1; i < dim; i++) row[i] = pair_error * (sums[i] - row[i]);
        row[0] = error;
    }
    return logit;
}

void model_learn_bias(click_model *model, const float *logits, const uint8_t *labels, size_t count)
{
    double gradient = 0;
    for (size_t i = 0; i < count; i++) gradient += probability_of(logits[i]) - labels[i];
    model->bias_squares += gradient * gradient;
    if (model->bias_squares > 0) model->bias -= BIAS_RATE * gradient / sqrt(model->bias_squares);
}
