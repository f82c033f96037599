/* Seeded jobs of 1 to 1,024 ranks, which run the real checks, decisions, rounds and emergencies
 * over the rows, disk and memory of fake_rank.h, with the default triggers. Given a job's number as
 * its argument, it runs that job alone and prints each step. Given two, it runs that range. */
#include "kvstore/base/log.h"
#include "tests/eviction/fake_rank.h"
#include "tests/support/process.h"
#include "tests/support/testing.h"

#include <stdio.h>

enum { WARM_UP = 100, HOT_ROWS = 64, TINY_ROWS = 3, MOST_PHASES = 8, FEW_TABLES = 12 };
enum { QUICK_JOBS = SANITIZED ? 10 : 30 };
static const int64_t SHARE = GIB; /* a rank's memory */

/* ---- What a job is. Sizes are fractions of a rank's memory ---- */

typedef struct phase {
    uint32_t end;
    double growth;    /* in a step */
    double load;      /* in a step, by `write` */
    double neighbour; /* what another program comes to hold, at NEIGHBOUR_PACE */
} phase;

static const double NEIGHBOUR_PACE = 0.005;

typedef struct table_plan {
    double growth_share;
    uint32_t row_bytes;
    uint32_t uses; /* of rows that exist, in a step */
    bool is_tiny;  /* a few rows, all used at every step */
} table_plan;

typedef struct job_plan {
    uint32_t ranks, ranks_per_host, steps, table_count;
    bool has_own_limits; /* or else only the host's */
    bool hides_peaks;    /* behind an earlier VmHWM */
    double base, peak, rare_peak, warm_start;
    int64_t rows_scale; /* each row stands for this many, which sets the pace of rounds */
    phase phases[MOST_PHASES];
    table_plan tables[MOST_TABLES];
    eviction_policy policy;
    table_policy policies[MOST_TABLES];
} job_plan;

static double between(uint64_t *seed, double low, double high)
{
    return low + (high - low) * (random_float(seed) + 1) / 2;
}

static double log_between(uint64_t *seed, double low, double high)
{
    return exp(between(seed, log(low), log(high)));
}

static bool one_in(uint64_t *seed, uint64_t count)
{
    return !random_below(seed, count);
}

static uint32_t draw_ranks(uint64_t *seed, uint32_t number)
{
    if (number % 500 == 499) return 1024;
    if (number % 100 == 49) return (uint32_t)between(seed, 100, 300);
    return (uint32_t)(number % 10 == 9 ? between(seed, 9, 65) : log_between(seed, 1, 9));
}

static void draw_phases(uint64_t *seed, job_plan *plan)
{
    double usual = log_between(seed, 0.0005, 0.01);
    for (uint32_t i = 0, end = 0; i < MOST_PHASES; i++) {
        phase *next = &plan->phases[i];
        end += (uint32_t)between(seed, 30, plan->steps / 3.0);
        *next = (phase){.end = i + 1 < MOST_PHASES ? end : UINT32_MAX, .growth = usual};
        if (one_in(seed, 4)) next->growth = one_in(seed, 2) ? 0 : fmin(10 * usual, 0.03);
        if (one_in(seed, 8)) next->load = log_between(seed, 0.001, 0.02);
        if (one_in(seed, 4)) next->neighbour = between(seed, 0.05, 0.25);
    }
}

static void draw_tables(uint64_t *seed, bool has_many, job_plan *plan)
{
    /* Few ranks have more rows than a sample takes. */
    double rows = fmax(log_between(seed, 2000, 60000) / plan->ranks, has_many ? 20000 : 1000),
           shares = 0;
    eviction_order order = one_in(seed, 2) ? ORDER_LRU : ORDER_LFU;
    bool mixes_orders = one_in(seed, 5);
    plan->rows_scale = (int64_t)(log_between(seed, 1e5, 3e7) / rows) + 1;
    plan->table_count = 1 + (uint32_t)random_below(seed, plan->ranks > 64 ? 4 : FEW_TABLES);
    if (has_many) plan->table_count = (uint32_t)between(seed, 100, MOST_TABLES);
    double rows_in_few = rows * fmin((double)FEW_TABLES / plan->table_count, 1);
    for (uint32_t t = 0; t < plan->table_count; t++) {
        table_plan *table = &plan->tables[t];
        *table =
            (table_plan){.row_bytes = (uint32_t)((double)SHARE / rows * log_between(seed, 0.4, 3)),
                         .uses = (uint32_t)log_between(seed, 1, rows_in_few / 500 + 2),
                         .is_tiny = t && one_in(seed, 4)};
        shares += table->growth_share = table->is_tiny ? 0 : log_between(seed, 0.001, 1);
        plan->policies[t] = (table_policy){
            .order = mixes_orders && one_in(seed, 2) ? ORDER_LRU + ORDER_LFU - order : order,
            .action = one_in(seed, 4) ? ACTION_SPILL : ACTION_DROP,
            .decay = {UNIT_STEPS, one_in(seed, 2) ? 0 : 200},
            .min_rows = t && one_in(seed, 6) ? (uint64_t)(rows_in_few / 200) * plan->ranks : 0};
        plan->policies[t].drops_for_memory = plan->policies[t].action == ACTION_DROP;
    }
    for (uint32_t t = 0; t < plan->table_count; t++) plan->tables[t].growth_share /= shares;
}

static job_plan draw_job(uint32_t number, uint64_t *seed)
{
    bool has_many_tables = number % 10 == 4;
    job_plan plan = {.ranks = has_many_tables ? 1 + number % 3 : draw_ranks(seed, number),
                     .policy = {.check_interval = DEFAULT_CHECK_INTERVAL,
                                .checks_in_cold_start = true,
                                .free_mem = {true, {0.1, true}, {0.15, true}}}};
    plan.policy.check_lag = one_in(seed, 4) ? 2 : 1;
    plan.ranks_per_host = 1U << random_below(seed, 4);
    plan.steps = plan.ranks > 64 ? 400 : 800;
    plan.has_own_limits = one_in(seed, 2);
    plan.hides_peaks = one_in(seed, 4);
    plan.base = between(seed, 0.02, 0.15);
    plan.peak = one_in(seed, 4) ? 0 : between(seed, 0.01, 0.25);
    plan.rare_peak = one_in(seed, 3) ? 0.015 : 0;
    plan.warm_start = one_in(seed, 2) ? between(seed, 0.1, 1.5) : 0;
    draw_phases(seed, &plan);
    draw_tables(seed, has_many_tables, &plan);
    return plan;
}

/* ---- Running it ---- */

typedef struct sim_rank {
    struct sim_job *job;
    row_shard shard;
    meminfo process;
    moment now;
    memory_monitor monitor;
    headroom room;
    communicator comm;
    evictor eviction;
    double pace;                  /* of its growth, over the job's */
    double rows_due[MOST_TABLES]; /* the fraction of a row that growth has left over */
    uint64_t (*hot)[HOT_ROWS];    /* by table, the hashes that come again */
    uint64_t created_bytes;
    int64_t *posted;
} sim_rank;

typedef struct figures {
    uint64_t steps, emergency_steps, rounds, dropped, too_hot, over_limit;
    double highest; /* use at a peak, over the limit */
} figures;

typedef struct sim_job {
    uint32_t number;
    job_plan plan;
    uint64_t seed;
    sim_rank *ranks;
    fake_host *hosts;
    double neighbour;
    int64_t *sums[2]; /* of the last two checks */
    size_t sum_count;
    uint64_t posts;
    figures seen;
} sim_job;

static const sim_job *running;

decision __real_decide(const check_context *, const check_records *, bytes_to_free *,
                       double *);                                                  // NOLINT
decision __wrap_decide(const check_context *context, const check_records *records, // NOLINT
                       bytes_to_free *to_free, double *keep_shares)
{
    for (uint32_t r = 0; r < records->rank_count; r++)
        records->ranks[r].rows *= running->plan.rows_scale;
    return __real_decide(context, records, to_free, keep_shares);
}

void __wrap_alloc_purge(void)
{
} // NOLINT

/* The ranks take their steps in turn, so all have posted by the time that the first needs a sum. */
static int post_sum(void *context, int channel, int64_t *values, size_t count)
{
    (void)channel;
    sim_rank *self = context;
    sim_job *job = self->job;
    int64_t **sums = &job->sums[self->eviction.checks % 2];
    if (job->posts++ % job->plan.ranks == 0) {
        free(*sums);
        *sums = zeroed(job->sum_count = count, sizeof *values);
    }
    for (size_t i = 0; i < count; i++) (*sums)[i] += values[i];
    self->posted = values;
    return COMM_PENDING;
}

static int poll_sum(void *context, int channel)
{
    (void)channel;
    sim_rank *self = context;
    const sim_job *job = self->job;
    assert_true(job->posts >= self->eviction.checks * job->plan.ranks);
    memcpy(self->posted, job->sums[self->eviction.checks % 2], job->sum_count * sizeof(int64_t));
    return COMM_DONE;
}

static size_t no_buffers(void *engine, bool freeing)
{
    (void)engine, (void)freeing;
    return 0;
}

static void open_rank(sim_job *job, uint32_t r)
{
    static const char *names[MOST_TABLES];
    for (uint32_t t = 0; t < MOST_TABLES; t++) names[t] = "t";
    const job_plan *plan = &job->plan;
    sim_rank *self = &job->ranks[r];
    fake_host *host = &job->hosts[r / plan->ranks_per_host];
    *self = (sim_rank){
        .job = job,
        .shard = {.tables = zeroed(plan->table_count, sizeof(fake_table)),
                  .disk.budget = SHARE,
                  .table_count = plan->table_count,
                  .host = host},
        .hot = zeroed(plan->table_count, sizeof *self->hot),
        .process = {&self->shard, (int64_t)(plan->base * (double)SHARE),
                    .high_water = plan->hides_peaks ? 2 * SHARE : 0},
        .now = {1, 0},
        .monitor = {&plan->policy, plan->policies, names, &self->shard, &self->now, no_buffers,
                    .source = &self->process},
        .comm = {r, plan->ranks, self, post_sum, .poll = poll_sum, .timeout_seconds = 1e9},
        .pace = between(&job->seed, 0.7, 1.3)};
    for (uint32_t t = 0; t < plan->table_count; t++)
        self->shard.tables[t].row_bytes = plan->tables[t].row_bytes;
    host->name = host - job->hosts + 1;
    host->ranks++;
    host->total += plan->has_own_limits ? 4 * SHARE : SHARE;
    host->used += self->process.outside;
}

static void start_rank(sim_rank *self)
{
    const job_plan *plan = &self->job->plan;
    amount limit = {plan->has_own_limits ? (double)SHARE : 0, false};
    assert_ok(monitor_init(&self->monitor, limit, plan->ranks));
    assert_ok(headroom_init(&self->room, &self->monitor, self->comm.rank, plan->ranks));
    assert_ok(evictor_init(&self->eviction, &self->room, &self->comm));
    evictor_start(&self->eviction);
}

static void use_row(sim_rank *self, uint32_t t, fake_row *row)
{
    usage_touch(&row->usage, &self->job->plan.policies[t].decay, self->now, 1, 0);
}

static void add_rows(sim_rank *self, uint32_t t, double share, bool is_load)
{
    const table_plan *table = &self->job->plan.tables[t];
    uint64_t *seed = &self->job->seed;
    self->rows_due[t] += share * table->growth_share * (double)SHARE / table->row_bytes;
    uint64_t rows = (uint64_t)self->rows_due[t];
    self->rows_due[t] -= (double)rows;
    table_usage before = is_load ? monitor_begin_load(&self->monitor, t) : (table_usage){0};
    assert_ok(headroom_take(&self->room, rows * table->row_bytes));
    for (uint64_t i = 0; i < rows; i++) {
        fake_row *row = fake_add(&self->shard, t, true, seed);
        use_row(self, t, row);
        if (one_in(seed, 16)) self->hot[t][random_below(seed, HOT_ROWS)] = row->hash;
    }
    if (is_load) monitor_end_load(&self->monitor, t, before);
    if (!is_load) self->created_bytes += rows * table->row_bytes;
}

/* A row that has left memory comes back from disk, or is made anew. */
static void use_again(sim_rank *self, uint32_t t)
{
    const job_plan *plan = &self->job->plan;
    const table_plan *table = &plan->tables[t];
    for (uint32_t i = 0; i < (table->is_tiny ? TINY_ROWS : table->uses); i++) {
        uint64_t *hash =
            &self->hot[t][table->is_tiny ? i : random_below(&self->job->seed, HOT_ROWS)];
        if (!*hash && !table->is_tiny) continue;
        fake_row *row = fake_find(&self->shard.tables[t], *hash);
        if (!row) {
            bool is_new = plan->policies[t].action == ACTION_DROP;
            assert_ok(headroom_take(&self->room, table->row_bytes));
            row = fake_add(&self->shard, t, is_new, &self->job->seed);
            self->created_bytes += is_new ? table->row_bytes : 0;
            *hash = row->hash;
        }
        for (int use = 0; use < (table->is_tiny ? 100 : 1); use++) use_row(self, t, row);
    }
}

static void load_rows(sim_rank *self, double share)
{
    for (uint32_t t = 0; share > 0 && t < self->shard.table_count; t++)
        add_rows(self, t, share, true);
}

/* A neighbour is in the process if that is what has a limit, and otherwise on its host. */
static void move_neighbour(sim_job *job, double wanted)
{
    double next = fmin(wanted, job->neighbour + NEIGHBOUR_PACE);
    int64_t change = (int64_t)(next * (double)SHARE) - (int64_t)(job->neighbour * (double)SHARE);
    job->neighbour = next;
    for (uint32_t r = 0; r < job->plan.ranks; r++) {
        if (r / job->plan.ranks_per_host % 3) continue;
        job->ranks[r].shard.host->used += change;
        if (job->plan.has_own_limits) job->ranks[r].process.outside += change;
    }
}

/* All ranks are at their peaks at once. Returns the highest use, over its limit. */
static double reach_peaks(sim_job *job, uint32_t step)
{
    const job_plan *plan = &job->plan;
    double size = plan->peak * between(&job->seed, 0.95, 1) + (step % 70 ? 0 : plan->rare_peak);
    int64_t bytes = (int64_t)(size * (double)SHARE);
    double highest = 0;
    for (sim_rank *self = job->ranks; self < job->ranks + plan->ranks; self++) {
        const fake_host *host = self->shard.host;
        double own = (double)fake_peak(&self->process, bytes) / (double)SHARE;
        double shared = (double)(host->used + bytes * host->ranks) / (double)host->total;
        highest = fmax(highest, plan->has_own_limits ? own : shared);
    }
    return highest;
}

/* The highest use in the midst of a spill since the last call, over its limit. */
static double use_in_spills(sim_job *job)
{
    double highest = 0;
    for (sim_rank *self = job->ranks; self < job->ranks + job->plan.ranks; self++) {
        highest = fmax(highest, job->plan.has_own_limits
                                    ? (double)(self->process.outside + self->shard.most_bytes) /
                                          (double)SHARE
                                    : self->shard.most_of_host);
        self->shard.most_bytes = 0;
        self->shard.most_of_host = 0;
    }
    return highest;
}

/* ---- Judging it ---- */

/* As the docs put it: the last step, or the count for each byte when the round began. */
static double heat_of(const sim_rank *self, uint32_t t, const row_usage *usage, uint32_t began)
{
    const table_policy *policy = &self->job->plan.policies[t];
    if (policy->order == ORDER_LRU) return usage->last.step;
    double age = (double)began - usage->last.step;
    double decay = policy->decay.half_life > 0 ? exp2(-age / policy->decay.half_life) : 1;
    return usage->count * decay / self->shard.tables[t].row_bytes;
}

/* Judges the first `count` dropped rows, which are of the round that began at that step. A row
 * could have gone instead if it has stayed, unused since, and has no `min_rows`. What a round has
 * not yet swept when another takes over is that one's to judge. */
static void judge_round(sim_rank *self, const table_sweep *sweeps, uint32_t began, size_t count)
{
    const job_plan *plan = &self->job->plan;
    double coldest[] = {[ORDER_LRU] = INFINITY, [ORDER_LFU] = INFINITY};
    for (uint32_t t = 0; count && t < plan->table_count; t++) {
        const fake_table *table = &self->shard.tables[t];
        if (!table->cells || plan->policies[t].min_rows) continue;
        double *least = &coldest[plan->policies[t].order];
        for (const fake_row *row = table->cells; row < table->cells + (1 << table->bits); row++)
            if (row->hash && row->usage.last.step <= began &&
                (sweeps[t].finished || row->hash - sweeps[t].origin < sweeps[t].swept))
                *least = fmin(*least, heat_of(self, t, &row->usage, began));
    }
    dropped_row *rows = self->shard.dropped.data;
    for (size_t i = 0; i < count; i++) {
        double bound = coldest[plan->policies[rows[i].table].order] * (1 + 1e-6);
        self->job->seen.too_hot += heat_of(self, rows[i].table, &rows[i].usage, began) > bound;
    }
    self->job->seen.dropped += count;
    self->shard.dropped_count -= count;
    if (count) memmove(rows, rows + count, self->shard.dropped_count * sizeof *rows);
}

static void end_step(sim_rank *self)
{
    const eviction_round *sweep = &self->eviction.sweep;
    table_sweep before[MOST_TABLES];
    memcpy(before, sweep->sweeps, self->shard.table_count * sizeof *before);
    uint32_t began = sweep->goal.at.step;
    size_t dropped = self->shard.dropped_count;
    bool started;
    self->now.step++;
    assert_ok(evictor_step(&self->eviction, &started));
    if (started) judge_round(self, before, began, dropped);
    if (!self->eviction.active)
        judge_round(self, sweep->sweeps, sweep->goal.at.step, self->shard.dropped_count);
    headroom_step(&self->room);
    fake_disk_step(&self->shard);

    const sim_rank *first = self->job->ranks;
    const round_history *own = &self->room.history, *others = &first->room.history;
    assert_true(self->eviction.active == first->eviction.active && own->rounds == others->rounds);
    if (!own->rounds) return;
    assert_true(history_latest(own)->start_step == history_latest(others)->start_step &&
                history_latest(own)->end_step == history_latest(others)->end_step);
}

static uint64_t count_emergencies(const sim_job *job)
{
    uint64_t count = 0;
    for (uint32_t r = 0; r < job->plan.ranks; r++) count += job->ranks[r].room.emergencies;
    return count;
}

static void check_min_rows(const sim_job *job, uint64_t *most_rows)
{
    for (uint32_t t = 0; t < job->plan.table_count; t++) {
        uint64_t rows = 0;
        for (uint32_t r = 0; r < job->plan.ranks; r++)
            rows += job->ranks[r].shard.tables[t].usage.rows;
        most_rows[t] = MAX(most_rows[t], rows);
        assert_in_range(rows, MIN(most_rows[t], job->plan.policies[t].min_rows), UINT64_MAX);
    }
}

static void close_rank(sim_rank *self)
{
    uint64_t dropped_bytes = 0;
    for (uint32_t t = 0; t < self->shard.table_count; t++) {
        const fake_table *table = &self->shard.tables[t];
        dropped_bytes += table->counters.dropped * table->row_bytes;
        if (self->job->plan.tables[t].is_tiny && table->counters.dropped)
            fail_msg("job %u has dropped rows of a table that is all hot", self->job->number);
    }
    /* Neither a load, a peak nor a neighbour justifies a drop. The margin is for samples. */
    assert_in_range(dropped_bytes, 0, self->created_bytes + self->created_bytes / 20 + SHARE / 100);
    evictor_free(&self->eviction);
    headroom_free(&self->room);
    monitor_free(&self->monitor);
    fake_free(&self->shard);
    free(self->hot);
}

static void run_step(sim_job *job, const phase *now, uint32_t step, bool traced)
{
    sim_rank *end = job->ranks + job->plan.ranks;
    uint64_t emergencies = count_emergencies(job);
    double in_warm_start = use_in_spills(job);
    move_neighbour(job, now->neighbour);
    for (sim_rank *self = job->ranks; self < end; self++) {
        load_rows(self, now->load);
        headroom_begin_batch(&self->room);
        for (uint32_t t = 0; t < job->plan.table_count; t++) {
            add_rows(self, t, now->growth * self->pace, false);
            use_again(self, t);
        }
    }
    double use = reach_peaks(job, step);
    for (sim_rank *self = job->ranks; self < end; self++) end_step(self);
    use = fmax(use, fmax(in_warm_start, use_in_spills(job)));
    bool is_emergency = count_emergencies(job) > emergencies;
    job->seen.highest = fmax(job->seen.highest, use);
    job->seen.over_limit += use > 1;
    job->seen.steps += step > WARM_UP;
    job->seen.emergency_steps += step > WARM_UP && is_emergency;
    if (traced)
        printf("step %u: use %.3f, growth %.4f, load %.4f, neighbour %.3f%s%s%s\n", step, use,
               now->growth, now->load, job->neighbour,
               job->ranks->eviction.pending ? ", check" : "",
               job->ranks->eviction.active ? ", round" : "", is_emergency ? ", emergency" : "");
}

static figures run_job(uint32_t number, bool traced)
{
    sim_job job = {number, .seed = hash_of_id(number + 1)};
    job.plan = draw_job(number, &job.seed);
    running = &job;
    job.ranks = zeroed(job.plan.ranks, sizeof *job.ranks);
    job.hosts = zeroed(job.plan.ranks, sizeof *job.hosts);
    sim_rank *end = job.ranks + job.plan.ranks;
    for (uint32_t r = 0; r < job.plan.ranks; r++) open_rank(&job, r);
    for (sim_rank *self = job.ranks; self < end; self++) start_rank(self);
    for (int part = 0; part < 50; part++)
        for (sim_rank *self = job.ranks; self < end; self++)
            load_rows(self, job.plan.warm_start / 50);

    uint64_t most_rows[MOST_TABLES] = {0};
    const phase *now = job.plan.phases;
    for (uint32_t step = 1; step <= job.plan.steps; step++) {
        now += step > now->end;
        run_step(&job, now, step, traced);
        check_min_rows(&job, most_rows);
    }
    job.seen.rounds = job.ranks->room.history.rounds;
    for (sim_rank *self = job.ranks; self < end; self++) close_rank(self);
    free(job.ranks);
    free(job.hosts);
    free(job.sums[0]);
    free(job.sums[1]);
    running = NULL;
    return job.seen;
}

static void jobs_stay_bounded_and_drop_only_cold_rows(void **state)
{
    char *const *words = *state;
    bool traced = words[0] && !words[1];
    uint32_t first = words[0] ? (uint32_t)strtoul(words[0], NULL, 10) : 0;
    uint32_t count = traced ? 1 : long_tests() ? 1000 : QUICK_JOBS;
    if (words[0] && words[1]) count = (uint32_t)strtoul(words[1], NULL, 10) + 1 - first;
    figures all = {0};
    for (uint32_t number = first; number < first + count; number++) {
        figures one = run_job(number, traced);
        if (one.over_limit || one.emergency_steps * 50 > one.steps ||
            one.too_hot * 10 > one.dropped)
            print_message("job %u: highest use %.3f, %lu emergency steps, %lu of %lu too hot\n",
                          number, one.highest, (unsigned long)one.emergency_steps,
                          (unsigned long)one.too_hot, (unsigned long)one.dropped);
        all = (figures){all.steps + one.steps,         all.emergency_steps + one.emergency_steps,
                        all.rounds + one.rounds,       all.dropped + one.dropped,
                        all.too_hot + one.too_hot,     all.over_limit + one.over_limit,
                        fmax(all.highest, one.highest)};
    }
    print_message(
        "%u jobs, %lu rounds: highest use %.3f of the limit, %.2f%% of %lu dropped rows too "
        "hot, %.2f%% of steps emergencies\n",
        count, (unsigned long)all.rounds, all.highest,
        100 * (double)all.too_hot / (double)all.dropped, (unsigned long)all.dropped,
        100 * (double)all.emergency_steps / (double)all.steps);
    assert_int_equal(all.over_limit, 0);
    assert_true(all.too_hot * 50 < all.dropped);
    /* One job can be unlucky, so only the whole run is held to 0.3%. */
    assert_true(all.emergency_steps * 1000 < all.steps * (count < 1000 ? 10 : 3));
}

static void print_line(void *traced, int level, const char *message)
{
    (void)level;
    if (traced) puts(message);
}

int main(int argc, char **argv)
{
    log_set_sink(print_line, argc == 2 ? argv : NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(jobs_stay_bounded_and_drop_only_cold_rows, argv + 1)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
