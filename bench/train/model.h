/* A factorization machine. A row is its id's weight, and then dim - 1 factors. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct click_model {
    size_t fields, dim;
    double bias, bias_squares; /* the one dense parameter, which every rank keeps alike */
} click_model;

/* The Adagrad rate that suits the model's rows. */
double model_learning_rate(const click_model *model);

double probability_of(double logit);

/* Gives an example's logit. Replaces its rows, one for each field, with the gradient of `weight`
 * times its log loss. `sums` has room for dim floats. */
float model_predict(const click_model *model, float *rows, float *sums, uint8_t label,
                    float weight);

void model_learn_bias(click_model *model, const float *logits, const uint8_t *labels, size_t count);
