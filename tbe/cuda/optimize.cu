/* The update. One team sums a row's gradient and applies the optimizer, so the sum never reaches
 * memory. The kernel is built apart for the usual optimizers and for fp32, since fewer registers
 * let more rows be in flight. Any other store, such as one that mixes them, still makes one launch,
 * of a general kernel. */
#include "tbe/cuda/sums.cuh"

enum { ANY_OPTIMIZER = -1 };

struct update_job : group_job {
    char *row;
    uint64_t noise_key; /* for 16-bit rows */
    float rowwise;      /* the state of a row-wise optimizer */
    uint8_t type;
    bool is_sampled;
};

/* One quad of a row, and of each part of its optimizer state. */
struct row_quads {
    packed_quad weights;
    quad first, second;
};

struct row_update {
    char *row;
    row_shape shape;
    optimizer_type method;
    const update_rule *rule;

    __device__ char *state_at(uint32_t part, uint32_t column) const
    {
        return row + record_state_offset(&shape, part) + column * sizeof(float);
    }

    __device__ uint32_t state_parts() const
    {
        return optimizer_state_floats(method, 1);
    }

    __device__ row_quads load(uint32_t column) const
    {
        return {load_packed(row, shape.type, column),
                state_parts() > 0 ? load_aligned(state_at(0, column)) : quad{},
                state_parts() > 1 ? load_aligned(state_at(1, column)) : quad{}};
    }

    /* Returns the change of each weight. */
    __device__ quad store_stepped(uint32_t column, row_quads old, quad gradient, float rate,
                                  uint64_t noise_key) const
    {
        quad weights = widen(old.weights, shape.type), changes;
        FOR_QUAD(i)
        {
            float stepped = optimizer_step(method, rule, rate, weights.at[i], gradient.at[i],
                                           &old.first.at[i], &old.second.at[i]);
            changes.at[i] = column + i < shape.dim ? stepped - weights.at[i] : 0;
            weights.at[i] = stepped;
        }
        if (state_parts() > 0) store_aligned(state_at(0, column), old.first);
        if (state_parts() > 1) store_aligned(state_at(1, column), old.second);
        store_weights(row, shape.type, column, weights, [&](float value, uint32_t element) {
            return round_stochastically(shape.type, value, random_words(noise_key, element));
        });
        return changes;
    }
};

/* A row-wise optimizer needs the whole gradient first. A team holds its first 128 columns, which
 * are `held`, and sums the others twice. */
static __device__ float rowwise_rate(const team &us, const gradient_sums &sums,
                                     const update_job &job, const row_update &update, quad held)
{
    float squares = 0, rate = 0;
    add_squares(&squares, held);
    for (uint32_t column = QUAD * (us.size + us.lane); column < job.dim; column += QUAD * us.size)
        add_squares(&squares, sum_of_group(sums, job, column));
    squares = us.sum(squares);
    if (us.lane == 0) {
        float state = job.rowwise;
        rate = rowwise_step(update.method, update.rule, &state, squares, job.dim);
        header_of(job.row)->rowwise = state;
    }
    return us.from_leader(rate);
}

/* Returns this thread's part of the squared length of the row's change. */
static __device__ float update_row(const team &us, const gradient_sums &sums, const update_job &job,
                                   const row_update &update)
{
    bool is_rowwise = optimizer_is_rowwise(update.method);

    float rate = 0, change = 0;
#pragma unroll 1
    for (uint32_t pass = 0; pass < job.dim; pass += QUAD * us.size) {
        uint32_t column = pass + QUAD * us.lane;
        row_quads old = {};
        quad gradient = {};
        if (column < job.dim) {
            old = update.load(column);
            gradient = sum_of_group(sums, job, column);
        }
        if (is_rowwise && pass == 0) rate = rowwise_rate(us, sums, job, update, gradient);
        if (column < job.dim)
            add_squares(&change, update.store_stepped(column, old, gradient, rate, job.noise_key));
    }
    return change;
}

static __device__ bool is_sampled(const group_view &groups, const group_job &job, uint64_t key)
{
    uint32_t first = groups.segment_starts[job.table];
    return job.group == first + multiply_high(key, groups.segment_starts[job.table + 1] - first);
}

struct update_call {
    kernel_context context;
    gradient_sums sums;
    tiling tiles;
    char *const *rows;
    const update_rule *rules;
    const uint32_t *not_finite;
    device_verdict *verdict;
};

/* How many blocks should fit on a multiprocessor. Left to itself, ptxas spills registers to fit one
 * more. */
constexpr int resident_blocks(int optimizer, bool all_fp32)
{
    return all_fp32 && optimizer != ANY_OPTIMIZER ? 4 : 3;
}

template <int optimizer, bool all_fp32>
static __global__
__launch_bounds__(BLOCK_THREADS, resident_blocks(optimizer, all_fp32)) void update(update_call call)
{
    const kernel_context &context = call.context;
    auto method_of = [](const update_rule *rule) {
        return optimizer == ANY_OPTIMIZER ? rule->type : (optimizer_type)optimizer;
    };
    auto plan = [&](uint32_t number, update_job *job) {
        bool skips = *call.not_finite;
        if (!plan_group(context, call.sums, number, job) || skips) return false;
        const update_rule *rule = &call.rules[job->table];
        job->row = call.rows[job->group];
        job->noise_key =
            all_fp32 ? 0 : row_key(rule->rounding_key, call.sums.groups.hashes[job->group]);
        job->type = (uint8_t)context.tables[job->table].shape.type;
        job->is_sampled = is_sampled(call.sums.groups, *job, rule->rounding_key);
        if (!job->row) return false;
        job->rowwise = optimizer_is_rowwise(method_of(rule)) ? header_of(job->row)->rowwise : 0;
        return true;
    };
    run_jobs<update_job>(call.tiles, blockIdx.x, plan, [&](const team &us, const update_job &job) {
        const update_rule *rule = &call.rules[job.table];
        optimizer_type method = method_of(rule);
        row_shape shape = {job.dim, all_fp32 ? DTYPE_FP32 : (dtype)job.type,
                           optimizer_state_floats(method, job.dim)};
        float change = update_row(us, call.sums, job, {job.row, shape, method, rule});
        if (!job.is_sampled || !context.sampled_changes) return;
        change = us.sum(change);
        if (us.lane == 0) context.sampled_changes[job.table] = change;
    });
    if (thread_index() == 0 && *call.not_finite) call.verdict->skipped_update = 1;
}

template <int optimizer>
static status launch_update(const update_call &call)
{
    cudaStream_t stream = call.context.queue->stream;
    uint64_t threads = MAX(call.tiles.threads(), 1); /* a batch without ids has a verdict too */
    return call.context.dtypes == 1U << DTYPE_FP32
               ? launch<update<optimizer, true>>("update", stream, threads, call)
               : launch<update<optimizer, false>>("update", stream, threads, call);
}

status update_rows(const kernel_context *context, const grouping *groups,
                   const gradient_term *terms, float *chunks, char *const *rows,
                   const update_rule *rules, uint32_t *not_finite, device_verdict *verdict)
{
    gradient_sums sums;
    TRY(sum_parts(context, groups, terms, chunks, not_finite, &sums));
    tiling tiles = tiling_for(groups->keys, context->team_size);
    update_call call = {*context, sums, tiles, rows, rules, not_finite, verdict};
    switch (context->optimizers) {
    case 1U << OPTIMIZER_SGD:
        return launch_update<OPTIMIZER_SGD>(call);
    case 1U << OPTIMIZER_ADAGRAD:
        return launch_update<OPTIMIZER_ADAGRAD>(call);
    case 1U << OPTIMIZER_ROWWISE_ADAGRAD:
        return launch_update<OPTIMIZER_ROWWISE_ADAGRAD>(call);
    case 1U << OPTIMIZER_ADAM:
        return launch_update<OPTIMIZER_ADAM>(call);
    default:
        return launch_update<ANY_OPTIMIZER>(call);
    }
}
