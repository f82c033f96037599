#include "tests/tbe/api/reference.h"

#include <math.h>
#include <string.h>

static const double BETA1 = 0.9, BETA2 = 0.999;

size_t reference_state_dim(const reference_table *table)
{
    size_t dim = table->dim;
    const size_t floats[OPTIMIZERS] = {0, dim, 1, 2 * dim, dim + 1};
    return floats[table->optimizer];
}

reference_row *reference_use(reference_table *table, size_t row, reference_clock now)
{
    reference_row *used = &table->rows[row];
    if (table->half_life > 0) {
        double decay = exp2(-(double)(now.step - used->last_step) / table->half_life);
        used->count *= decay;
        used->score *= decay;
    }
    used->exists = true;
    used->last_step = now.step;
    used->last_time = now.time;
    return used;
}

void reference_erase(reference_table *table, size_t row)
{
    table->rows[row] = (reference_row){0};
    table->erasures[row]++;
}

void reference_count(const reference_term *terms, size_t count, reference_clock now)
{
    for (const reference_term *term = terms; term < terms + count; term++) {
        reference_table *table = term->table;
        reference_row *row = reference_use(table, term->row, now);
        row->count += 1;
        row->score += term->score;
        if (row->admitted || row->count < table->admit_after) continue;
        row->admitted = true;
        for (size_t d = 0; d < table->dim; d++)
            row->values[d] = table->initial[term->row * table->dim + d];
    }
}

void reference_pin(reference_term *terms, size_t count)
{
    for (reference_term *term = terms; term < terms + count; term++) {
        term->admitted = term->table->rows[term->row].admitted;
        term->erasures = term->table->erasures[term->row];
    }
}

void reference_pool(const reference_term *terms, size_t count, double *output)
{
    for (const reference_term *term = terms; term < terms + count; term++)
        for (size_t d = 0; d < term->table->dim; d++)
            output[term->at + d] +=
                term->share * term->weight * term->table->rows[term->row].values[d];
}

double reference_weight_grad(const reference_term *term, const float *gradient)
{
    double sum = 0;
    for (size_t d = 0; d < term->table->dim; d++)
        sum += gradient[term->at + d] * term->table->rows[term->row].values[d];
    return sum * term->share;
}

void reference_collect(const reference_term *terms, size_t count, const float *gradient,
                       double scale)
{
    for (const reference_term *term = terms; term < terms + count; term++) {
        if (!term->admitted || term->erasures != term->table->erasures[term->row]) continue;
        reference_row *row = &term->table->rows[term->row];
        row->has_gradient = true;
        for (size_t d = 0; d < term->table->dim; d++)
            row->gradient[d] += scale * term->share * term->weight * gradient[term->at + d];
    }
}

static double adam_direction(double *m, double v, double g, double step)
{
    *m = BETA1 * *m + (1 - BETA1) * g;
    return *m / (1 - pow(BETA1, step)) / (sqrt(v / (1 - pow(BETA2, step))) + REFERENCE_EPS);
}

static void update_row(const reference_table *table, reference_row *row, double step)
{
    size_t dim = table->dim;
    double *state = row->state;
    double mean_square = 0;
    for (size_t d = 0; d < dim; d++) mean_square += pow(row->gradient[d], 2) / (double)dim;
    if (table->optimizer == ROWWISE_ADAGRAD) state[0] += mean_square;
    if (table->optimizer == PARTIAL_ROWWISE_ADAM)
        state[dim] = BETA2 * state[dim] + (1 - BETA2) * mean_square;

    for (size_t d = 0; d < dim; d++) {
        double g = row->gradient[d];
        double direction = g;
        if (table->optimizer == ADAGRAD) {
            state[d] += g * g;
            direction = g / (sqrt(state[d]) + REFERENCE_EPS);
        } else if (table->optimizer == ROWWISE_ADAGRAD) {
            direction = g / (sqrt(state[0]) + REFERENCE_EPS);
        } else if (table->optimizer == ADAM) {
            state[dim + d] = BETA2 * state[dim + d] + (1 - BETA2) * g * g;
            direction = adam_direction(&state[d], state[dim + d], g, step);
        } else if (table->optimizer == PARTIAL_ROWWISE_ADAM) {
            direction = adam_direction(&state[d], state[dim], g, step);
        }
        row->values[d] *= 1 - table->lr * table->weight_decay;
        row->values[d] -= table->lr * direction;
    }
}

void reference_update(reference_table *table, reference_clock now)
{
    for (reference_row *row = table->rows; row < table->rows + REFERENCE_ROWS; row++) {
        if (!row->has_gradient) continue;
        update_row(table, row, (double)now.step);
        row->has_gradient = false;
        memset(row->gradient, 0, sizeof row->gradient);
    }
}
