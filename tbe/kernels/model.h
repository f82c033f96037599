/* How a table's rows start, pool and learn. Host and device share this. */
#pragma once

#include "kvstore/row/row.h"

typedef enum pooling { POOLING_SUM, POOLING_MEAN, POOLING_NONE } pooling;

typedef enum init_type { INIT_UNIFORM, INIT_NORMAL, INIT_ZEROS } init_type;

typedef struct initializer {
    init_type type;
    float low, high; /* uniform */
    float mean, std; /* normal */
} initializer;

/* Checkpoints store these values. */
typedef enum optimizer_type {
    OPTIMIZER_SGD,
    OPTIMIZER_ADAGRAD,
    OPTIMIZER_ROWWISE_ADAGRAD,
    OPTIMIZER_ADAM,
    OPTIMIZER_PARTIAL_ROWWISE_ADAM,
    OPTIMIZER_NONE,
    OPTIMIZER_FTRL
} optimizer_type;

typedef struct optimizer_settings {
    optimizer_type type;
    double lr, eps, beta1, beta2, weight_decay;
    double initial_accumulator; /* of the Adagrads' h, and of FTRL's n */
    double l1, l2, beta;        /* FTRL's */
} optimizer_settings;

/* Element-wise state: h, or m, or m and then v, or n and then z. */
SHARED_INLINE uint32_t optimizer_state_floats(optimizer_type type, uint32_t dim)
{
    if (type == OPTIMIZER_ADAM || type == OPTIMIZER_FTRL) return 2 * dim;
    return type == OPTIMIZER_ADAGRAD || type == OPTIMIZER_PARTIAL_ROWWISE_ADAM ? dim : 0;
}

SHARED_INLINE bool optimizer_is_rowwise(optimizer_type type)
{
    return type == OPTIMIZER_ROWWISE_ADAGRAD || type == OPTIMIZER_PARTIAL_ROWWISE_ADAM;
}

SHARED_INLINE bool optimizer_is_adam(optimizer_type type)
{
    return type == OPTIMIZER_ADAM || type == OPTIMIZER_PARTIAL_ROWWISE_ADAM;
}

/* Whether a float of a row's state may be negative. The others are sums of squares. */
static inline bool optimizer_state_is_signed(optimizer_type type, uint32_t dim, size_t index)
{
    if (type == OPTIMIZER_FTRL) return index >= dim;
    return optimizer_is_adam(type) && index < dim;
}

/* One update's constants, worked out once on the host. */
typedef struct update_rule {
    optimizer_type type;
    float lr, eps;
    float keep;  /* 1 - lr * weight_decay */
    union {      /* every step sends each table's rule to a GPU, so it is kept small */
        struct { /* the Adams' */
            float beta1, beta2;
            float one_minus_beta1, one_minus_beta2;
            float m_correction, v_correction; /* 1 / (1 - beta^step) */
        };
        struct {
            float initial_accumulator;
            float beta, lr_l1, lr_l2; /* FTRL's beta, and its l1 and l2 times lr */
        };
    };
    uint64_t rounding_key; /* with a row's hash and the element, seeds stochastic rounding */
} update_rule;

static inline update_rule update_rule_at(const optimizer_settings *settings, uint64_t step,
                                         uint64_t rounding_key)
{
    update_rule rule;
    memset(&rule, 0, sizeof rule);
    rule.type = settings->type;
    rule.lr = (float)settings->lr;
    rule.eps = (float)settings->eps;
    rule.keep = (float)(1 - settings->lr * settings->weight_decay);
    if (optimizer_is_adam(settings->type)) {
        rule.beta1 = (float)settings->beta1;
        rule.beta2 = (float)settings->beta2;
        rule.one_minus_beta1 = (float)(1 - settings->beta1);
        rule.one_minus_beta2 = (float)(1 - settings->beta2);
        rule.m_correction = (float)(1 / (1 - pow(settings->beta1, (double)step)));
        rule.v_correction = (float)(1 / (1 - pow(settings->beta2, (double)step)));
    } else {
        rule.initial_accumulator = (float)settings->initial_accumulator;
        rule.beta = (float)settings->beta;
        rule.lr_l1 = (float)(settings->lr * settings->l1);
        rule.lr_l2 = (float)(settings->lr * settings->l2);
    }
    rule.rounding_key = rounding_key;
    return rule;
}
