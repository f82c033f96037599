#include "tests/tbe/kernels/fixture.h"

#include <sys/mman.h>
#include <unistd.h>

static struct mapping {
    void *start;
    size_t bytes;
} mappings[256];
static size_t mapping_count;

static void unmap_all(void)
{
    for (; mapping_count > 0; mapping_count--)
        munmap(mappings[mapping_count - 1].start, mappings[mapping_count - 1].bytes);
}

static void run_trials(void (*check)(trial *run), dtype first, dtype last)
{
    static const uint32_t dims[] = {1,  2,  3,  4,  7,  8,   13,  16,  17,  24,  31,   32,
                                    48, 63, 64, 65, 96, 100, 128, 130, 255, 256, 1021, 4096};
    assert_true(cpu_kernels_choose() != NULL);
    for (size_t variant = 0; cpu_kernels_at(variant); variant++) {
        if (getenv("EBBKV_KERNELS") && cpu_kernels_at(variant) != cpu_kernels_choose()) continue;
        for (size_t i = 0; i < COUNT_OF(dims); i++) {
            for (dtype type = first; type <= last; type++) {
                trial run = {cpu_kernels_at(variant), dims[i], type, hash_combine(i, type)};
                unmap_all();
                check(&run);
            }
        }
    }
}

void for_each_trial(void (*check)(trial *run))
{
    run_trials(check, DTYPE_FP32, DTYPE_BF16);
}

void for_each_quantized_trial(void (*check)(trial *run))
{
    run_trials(check, DTYPE_INT8, DTYPE_INT4);
}

/* Addresses that fault until they are opened, and take no memory. */
static char *reserve(size_t bytes)
{
    char *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(start != MAP_FAILED && mapping_count < COUNT_OF(mappings));
    mappings[mapping_count++] = (struct mapping){start, bytes};
    return start;
}

static void open_pages(char *from, size_t bytes)
{
    size_t lead = (uintptr_t)from % (size_t)getpagesize();
    assert_int_equal(mprotect(from - lead, lead + bytes, PROT_READ | PROT_WRITE), 0);
}

void *guarded(trial *run, size_t bytes)
{
    size_t page = (size_t)getpagesize(), usable = round_up(bytes, page);
    char *start = reserve(usable + 2 * page) + page;
    if (usable > 0) open_pages(start, usable);
    return start + (random_below(&run->seed, 4) ? usable - bytes : 0);
}

void *sparse_rows(size_t row_bytes, size_t far)
{
    char *start = reserve((far + 1) * row_bytes);
    open_pages(start + row_bytes, row_bytes);
    open_pages(start + far * row_bytes, row_bytes);
    return start;
}

void *guarded_copy(trial *run, const void *data, size_t bytes)
{
    return memcpy(guarded(run, bytes), data, bytes);
}

float *random_floats(trial *run, size_t count)
{
    float *values = guarded(run, count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = random_float(&run->seed);
    return values;
}

uint32_t *random_indices(trial *run, size_t count, uint32_t bound)
{
    uint32_t *indices = guarded(run, count * sizeof *indices);
    for (size_t i = 0; i < count; i++) indices[i] = (uint32_t)random_below(&run->seed, bound);
    if (count > 0) indices[count / 2] = bound - 1; /* the row beside the guard page */
    return indices;
}

uint32_t *shuffled(trial *run, uint32_t count)
{
    uint32_t *order = guarded(run, count * sizeof *order);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t other = random_below(&run->seed, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

row_view random_table(trial *run)
{
    row_view rows = {.shape = {.dim = run->dim, .type = run->type}};
    size_t stride = shape_weight_bytes(&rows.shape);
    rows.weights = guarded(run, TABLE_ROWS * stride);
    const float *values = random_floats(run, TABLE_ROWS * run->dim);
    for (size_t slot = 0; slot < TABLE_ROWS; slot++)
        store_weights(rows.weights + slot * stride, &rows.shape, values + slot * run->dim);
    return rows;
}

gradient_groups random_groups(trial *run, size_t count, bool weighted)
{
    /* The kernels prefetch gradients only when there are many. */
    uint32_t gradients = run->dim == ROW_MAX_DIM && run->type == DTYPE_FP32 ? 80 : 9;
    uint32_t *starts = guarded(run, (count + 1) * sizeof *starts);
    for (size_t i = 0; i < count; i++)
        starts[i + 1] = starts[i] + 1 + (i % 3 ? 0 : (uint32_t)random_below(&run->seed, 6));
    gradient_groups groups = {.starts = starts, .count = count};
    groups.gradients = random_floats(run, gradients * run->dim);
    groups.terms = random_indices(run, starts[count], gradients);
    groups.weights = weighted ? random_floats(run, starts[count]) : NULL;
    return groups;
}

gradient_groups groups_from(gradient_groups groups, size_t first, size_t count)
{
    groups.starts += first;
    groups.count = count;
    return groups;
}

double group_sum(const gradient_groups *groups, uint32_t dim, size_t group, uint32_t column)
{
    double sum = 0;
    for (size_t t = groups->starts[group]; t < groups->starts[group + 1]; t++) {
        double weight = groups->weights ? groups->weights[t] : 1;
        sum += weight * groups->gradients[(size_t)groups->terms[t] * dim + column];
    }
    return sum;
}

static int fraction_bits(dtype type)
{
    return type == DTYPE_FP16 ? 10 : 7;
}

static int exponent_bias(dtype type)
{
    return type == DTYPE_FP16 ? 15 : 127;
}

double half_value(dtype type, uint16_t half)
{
    int bits = fraction_bits(type), bias = exponent_bias(type);
    int exponent = (half & 0x7fff) >> bits, fraction = half & ((1 << bits) - 1);
    double size =
        ldexp(exponent ? fraction + (1 << bits) : fraction, MAX(exponent, 1) - bias - bits);
    if (exponent == 2 * bias + 1) size = fraction ? NAN : INFINITY;
    return half >> 15 ? -size : size;
}

double weight_of(const row_view *rows, size_t slot, uint32_t column)
{
    const void *row = rows->weights + slot * shape_weight_bytes(&rows->shape);
    if (rows->shape.type == DTYPE_FP32) return ((const float *)row)[column];
    const uint16_t *halves = row;
    if (!dtype_is_quantized(rows->shape.type)) return half_value(rows->shape.type, halves[column]);
    int pair = halves[2 + column / (rows->shape.type == DTYPE_INT8 ? 2 : 4)];
    int code =
        rows->shape.type == DTYPE_INT8 ? pair >> column % 2 * 8 & 255 : pair >> column % 4 * 4 & 15;
    return (float)(code * half_value(DTYPE_FP16, halves[0]) + half_value(DTYPE_FP16, halves[1]));
}

double spacing_at(dtype type, double value)
{
    if (type == DTYPE_FP32) return 0;
    return ldexp(1, MAX(ilogb(value), 1 - exponent_bias(type)) - fraction_bits(type));
}

void check_near(const trial *run, double actual, double expected, double tolerance,
                const char *what)
{
    if (actual == expected || fabs(actual - expected) <= tolerance) return;
    fail_msg("%s, dim %u, dtype %d: %s is %.9g, and not within %g of %.9g", run->kernels->name,
             run->dim, (int)run->type, what, actual, tolerance, expected);
}
