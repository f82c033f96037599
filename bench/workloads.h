/* The named workloads, for C and for Python: workloads.py reads the lines of this table. */
#pragma once

/* The columns are fields of `workload`, in speed/workload.h. */
/* clang-format off */
#define WORKLOADS(X) \
/*    name      tables  rows     dim  batch   bag  zipf  new_ids  memory_limit  memory_share  optimizer        pooling  warmup  steps */ \
    X(hot,      8,      1000000, 64,  2048,   10,  1.05, 0,       NULL,         0,            ROWWISE_ADAGRAD, SUM,     20,     300)  \
    X(uniform,  8,      1000000, 64,  2048,   10,  0,    0,       NULL,         0,            ROWWISE_ADAGRAD, SUM,     20,     300)  \
    X(onehot,   26,     1000000, 16,  4096,   1,   1.05, 0,       NULL,         0,            ROWWISE_ADAGRAD, SUM,     20,     300)  \
    X(wide,     32,     100000,  128, 512,    20,  1.05, 0,       NULL,         0,            ROWWISE_ADAGRAD, SUM,     20,     300)  \
    X(drift,    8,      200000,  64,  2048,   10,  1.05, 0.01,    "1GiB",       0,            ROWWISE_ADAGRAD, SUM,     20,     3000) \
    X(tiered,   8,      1000000, 64,  2048,   10,  1.05, 0,       NULL,         0.25,         ROWWISE_ADAGRAD, SUM,     200,    100)  \
    X(sequence, 10,     1000000, 128, 104858, 1,   1.05, 0,       NULL,         0,            SGD,             NONE,    20,     100)
/* clang-format on */

#define WORKLOAD_CONSTANT(name, ...) WORKLOAD_##name,
typedef enum workload_name { WORKLOADS(WORKLOAD_CONSTANT) } workload_name;

/* "hot|uniform|...", for a FLAG_CHOICE. */
#define BAR_AND_NAME(name, ...) "|" #name
#define WORKLOAD_NAMES (&(WORKLOADS(BAR_AND_NAME))[1])
