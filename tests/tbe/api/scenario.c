#include "tests/tbe/api/scenario.h"

#include "kvstore/base/text.h"

#include <math.h>
#include <string.h>

enum { TABLES = 5, FEATURES = 8, MAX_RANKS = 4, MAX_OPEN = 3, MAX_BAG = 6, MAX_LISTED = 150 };

static const struct table_spec {
    const char *name, *dtype, *order;
    uint32_t dim;
    double precision; /* of a stored weight, where that is coarser than the arithmetic */
    double weight_decay, admit_after, half_life;
} TABLE_SPECS[TABLES] = {
    {"narrow", "fp32", "lru", 3, 0, 0, 1, 0},
    {"choosy", "fp32", "lfu", 8, 0, 0.1, 3, 7},
    {"wide", "fp32", "lru", 130, 0, 0.01, 1, 0},
    {"half", "fp16", "score", 8, 0x1p-10, 0, 1, 20},
    {"brain", "bf16", "lfu", 17, 0x1p-7, 0.1, 2, 0},
};
enum { SCORED_TABLE = 3 };

static const struct feature_spec {
    const char *name, *pooling;
    int table;
} FEATURE_SPECS[FEATURES] = {
    {"a", "sum", 0},  {"b", "none", 0}, {"c", "mean", 1}, {"d", "sum", 1},
    {"e", "none", 1}, {"f", "mean", 2}, {"g", "sum", 3},  {"h", "none", 4},
};

/* One rank's part in a call. The pooled output and the unpooled rows lie in one array. */
typedef struct rank_call {
    size_t ids, offsets, floats, pooled_floats;
    size_t first_float[FEATURES];
    int64_t *offset_list;
    reference_term *terms;
    float *gradient;
} rank_call;

typedef struct random_call {
    size_t feature_count;
    const char *features[FEATURES];
    bool weighted, scored;
    rank_call ranks[MAX_RANKS];
    ebb_batch batch;
    double *weight_grads; /* this rank's, as expected */
} random_call;

typedef struct player {
    ebb_store *store;
    int rank, ranks;
    uint64_t seed, digest;
    uint64_t ids[REFERENCE_ROWS];
    int32_t owners[REFERENCE_ROWS];
    reference_table tables[TABLES];
    reference_clock now;
    random_call open[MAX_OPEN];
    size_t open_count;
} player;

static size_t draw(player *self, size_t bound)
{
    return random_below(&self->seed, bound);
}

/* Skewed, so that some rows are hot and others are rarely seen. */
static size_t draw_row(player *self)
{
    return draw(self, 1 + draw(self, REFERENCE_ROWS));
}

/* Exact in every dtype. */
static float draw_value(player *self)
{
    return (float)draw(self, 129) / 64 - 1;
}

static void check_close(const char *what, double got, double expected, double precision)
{
    if (fabs(got - expected) <= 1e-4 * (1 + fabs(expected)) + precision * fabs(expected)) return;
    fail_msg("%s is %.9g, but the model has %.9g", what, got, expected);
}

static void check_floats(player *self, const char *what, const float *got, const double *expected,
                         size_t count)
{
    for (size_t i = 0; i < count; i++) check_close(what, got[i], expected[i], 0);
    self->digest = digest_bytes(self->digest, got, count * sizeof *got);
}

/* ---- Batches ---- */

static void draw_rank_call(player *self, const random_call *call, const int *features,
                           rank_call *part)
{
    size_t samples = draw(self, 40) ? draw(self, 12) : 600;
    size_t width = 0, columns[FEATURES];
    for (size_t f = 0; f < call->feature_count; f++) {
        const struct feature_spec *feature = &FEATURE_SPECS[features[f]];
        columns[f] = width;
        if (strcmp(feature->pooling, "none") != 0) width += TABLE_SPECS[feature->table].dim;
    }
    size_t bags = call->feature_count * samples;
    *part = (rank_call){.floats = samples * width, .pooled_floats = samples * width, .offsets = 1};
    part->offset_list = zeroed(bags + 1, sizeof(int64_t));
    part->terms = zeroed(bags * MAX_BAG, sizeof(reference_term));
    for (size_t f = 0; f < call->feature_count; f++) {
        const struct feature_spec *feature = &FEATURE_SPECS[features[f]];
        bool pooled = strcmp(feature->pooling, "none") != 0;
        part->first_float[f] = part->floats;
        for (size_t sample = 0; sample < samples; sample++) {
            for (size_t length = draw(self, MAX_BAG + 1), i = 0; i < length; i++) {
                reference_term *term = &part->terms[part->ids++];
                term->table = &self->tables[feature->table];
                term->row = draw_row(self);
                term->at = pooled ? sample * width + columns[f] : part->floats;
                term->share = strcmp(feature->pooling, "mean") == 0 ? 1 / (double)length : 1;
                term->weight = call->weighted ? draw_value(self) : 1;
                term->score = call->scored ? draw_value(self) : 0;
                if (!pooled) part->floats += term->table->dim;
            }
            part->offset_list[part->offsets++] = (int64_t)part->ids;
        }
    }
    part->gradient = zeroed(part->floats, sizeof(float));
    for (size_t i = 0; i < part->floats; i++) part->gradient[i] = random_float(&self->seed) / 4;
}

static random_call draw_call(player *self)
{
    random_call call = {.feature_count = FEATURES};
    call.weighted = draw(self, 2);
    call.scored = draw(self, 2);
    bool names_features = draw(self, 2);
    if (names_features) call.feature_count = 1 + draw(self, FEATURES);
    int features[FEATURES];
    for (size_t f = 0; f < call.feature_count; f++) {
        features[f] = (int)(names_features ? draw(self, FEATURES) : f);
        call.features[f] = names_features ? FEATURE_SPECS[features[f]].name : NULL;
        call.scored |= FEATURE_SPECS[features[f]].table == SCORED_TABLE;
    }
    for (int r = 0; r < self->ranks; r++) draw_rank_call(self, &call, features, &call.ranks[r]);
    return call;
}

static void free_call(random_call *call)
{
    for (int r = 0; r < MAX_RANKS; r++) {
        free(call->ranks[r].offset_list);
        free(call->ranks[r].terms);
        free(call->ranks[r].gradient);
    }
    free(call->weight_grads);
}

static void find_rows(const random_call *call, const rank_call *part, float *floats, float **rows)
{
    for (size_t f = 0; f < call->feature_count; f++) rows[f] = floats + part->first_float[f];
}

static void submit(player *self, random_call *call, bool training)
{
    const rank_call *own = &call->ranks[self->rank];
    uint64_t *ids = zeroed(own->ids, sizeof *ids);
    float *weights = zeroed(2 * own->ids, sizeof *weights);
    float *scores = weights + own->ids;
    for (size_t i = 0; i < own->ids; i++) {
        ids[i] = self->ids[own->terms[i].row];
        weights[i] = (float)own->terms[i].weight;
        scores[i] = (float)own->terms[i].score;
    }
    ebb_input input = {.size = sizeof input,
                       .ids = ids,
                       .num_ids = own->ids,
                       .offsets = own->offset_list,
                       .num_offsets = own->offsets,
                       .weights = call->weighted ? weights : NULL,
                       .scores = call->scored ? scores : NULL,
                       .features = call->features[0] ? call->features : NULL,
                       .num_features = call->feature_count};
    float *floats = zeroed(own->floats, sizeof *floats), *rows[FEATURES];
    memset(floats, 0xff, own->floats * sizeof *floats);
    find_rows(call, own, floats, rows);
    ebb_output output = {sizeof output, floats, own->pooled_floats, rows};
    if (!draw(self, 3)) assert_ok(ebb_prefetch(self->store, &input));
    assert_ok(training ? ebb_forward(self->store, &input, &output, &call->batch)
                       : ebb_lookup(self->store, &input, &output));

    double *expected = zeroed(own->floats, sizeof *expected);
    reference_pool(own->terms, own->ids, expected);
    check_floats(self, "an output", floats, expected, own->floats);
    free(expected);
    free(floats);
    free(weights);
    free(ids);
}

static void play_forward(player *self)
{
    if (self->open_count == MAX_OPEN) return;
    random_call *call = &self->open[self->open_count++];
    *call = draw_call(self);
    for (int r = 0; r < self->ranks; r++)
        reference_count(call->ranks[r].terms, call->ranks[r].ids, self->now);
    for (int r = 0; r < self->ranks; r++) reference_pin(call->ranks[r].terms, call->ranks[r].ids);
    submit(self, call, true);
    const rank_call *own = &call->ranks[self->rank];
    call->weight_grads = zeroed(own->ids, sizeof(double));
    for (size_t i = 0; i < own->ids; i++)
        call->weight_grads[i] = reference_weight_grad(&own->terms[i], own->gradient);
}

static void play_lookup(player *self)
{
    random_call call = draw_call(self);
    submit(self, &call, false);
    free_call(&call);
}

static random_call take_open_call(player *self)
{
    size_t chosen = draw(self, self->open_count);
    random_call call = self->open[chosen];
    self->open[chosen] = self->open[--self->open_count];
    return call;
}

static void play_release(player *self)
{
    if (!self->open_count) return;
    random_call call = take_open_call(self);
    assert_ok(ebb_release(self->store, call.batch));
    free_call(&call);
}

/* Rounding is stochastic, so the model checks that a weight went to a neighbour, and follows it. */
static void follow_rounding(player *self, int t)
{
    reference_table *table = &self->tables[t];
    size_t floats = (size_t)REFERENCE_ROWS * table->dim;
    ebb_rows rows = {.size = sizeof rows, .values = zeroed(floats, sizeof(float))};
    assert_ok(ebb_read(self->store, TABLE_SPECS[t].name, self->ids, REFERENCE_ROWS, &rows));
    /* Only the owner's are not zeros, so the sum has its bits. */
    assert_ok(ebb_all_reduce(self->store, (int64_t *)rows.values, floats / 2));
    for (size_t i = 0; i < floats; i++) {
        double *value = &table->rows[i / table->dim].values[i % table->dim];
        check_close("a rounded weight", rows.values[i], *value, TABLE_SPECS[t].precision);
        *value = rows.values[i];
    }
    free(rows.values);
}

static void play_backward(player *self)
{
    if (!self->open_count) return;
    size_t count = 1 + draw(self, self->open_count);
    float scale = draw(self, 2) ? 1 : 0.5F;
    random_call calls[MAX_OPEN];
    ebb_gradient gradients[MAX_OPEN];
    float *rows[MAX_OPEN][FEATURES];
    for (size_t i = 0; i < count; i++) {
        calls[i] = take_open_call(self);
        const rank_call *own = &calls[i].ranks[self->rank];
        find_rows(&calls[i], own, own->gradient, rows[i]);
        gradients[i] = (ebb_gradient){.size = sizeof *gradients,
                                      .batch = calls[i].batch,
                                      .pooled = own->gradient,
                                      .pooled_len = own->pooled_floats,
                                      .rows = (const float *const *)rows[i]};
        if (calls[i].weighted) gradients[i].weight_grads = zeroed(own->ids, sizeof(float));
        for (const rank_call *part = calls[i].ranks; part < calls[i].ranks + self->ranks; part++)
            reference_collect(part->terms, part->ids, part->gradient, (double)scale / self->ranks);
    }
    assert_ok(ebb_backward(self->store, gradients, count, scale));
    for (int t = 0; t < TABLES; t++) {
        reference_update(&self->tables[t], self->now);
        if (TABLE_SPECS[t].precision > 0) follow_rounding(self, t);
    }
    for (size_t i = 0; i < count; i++) {
        size_t ids = calls[i].weighted ? calls[i].ranks[self->rank].ids : 0;
        for (size_t at = 0; at < ids; at++) calls[i].weight_grads[at] *= scale;
        check_floats(self, "a weight's gradient", gradients[i].weight_grads, calls[i].weight_grads,
                     ids);
        free(gradients[i].weight_grads);
        free_call(&calls[i]);
    }
}

/* ---- Rows by id ---- */

typedef struct listed_rows {
    uint64_t ids[MAX_LISTED], last_steps[MAX_LISTED];
    float values[MAX_LISTED * REFERENCE_MAX_DIM], state[MAX_LISTED * 2 * REFERENCE_MAX_DIM];
    float counts[MAX_LISTED], scores[MAX_LISTED];
    double last_times[MAX_LISTED];
    uint8_t admitted[MAX_LISTED], found[MAX_LISTED];
} listed_rows;

static listed_rows listed;
static const ebb_rows ALL_FIELDS = {sizeof(ebb_rows),  listed.values,   listed.state,
                                    listed.counts,     listed.scores,   listed.last_steps,
                                    listed.last_times, listed.admitted, listed.found};

static const reference_row *own_row(const player *self, int t, size_t row)
{
    static const reference_row absent;
    return self->owners[row] == self->rank ? &self->tables[t].rows[row] : &absent;
}

static void check_listed(player *self, int t, size_t at, size_t row)
{
    const reference_row *expected = own_row(self, t, row);
    size_t dim = self->tables[t].dim, state_dim = reference_state_dim(&self->tables[t]);
    assert_int_equal(listed.found[at], expected->exists);
    assert_int_equal(listed.admitted[at], expected->admitted);
    assert_int_equal(listed.last_steps[at], expected->last_step);
    assert_true(listed.last_times[at] == expected->last_time);
    check_floats(self, "a count", &listed.counts[at], &expected->count, 1);
    check_floats(self, "a score", &listed.scores[at], &expected->score, 1);
    check_floats(self, "a weight", &listed.values[at * dim], expected->values, dim);
    check_floats(self, "a row's state", &listed.state[at * state_dim], expected->state, state_dim);
}

static size_t draw_listed(player *self, size_t *rows)
{
    size_t count = draw(self, MAX_LISTED / 3);
    for (size_t i = 0; i < count; i++) listed.ids[i] = self->ids[rows[i] = draw_row(self)];
    return count;
}

static void play_read(player *self)
{
    int t = (int)draw(self, TABLES);
    size_t rows[MAX_LISTED], count = draw_listed(self, rows);
    assert_ok(ebb_read(self->store, TABLE_SPECS[t].name, listed.ids, count, &ALL_FIELDS));
    for (size_t i = 0; i < count; i++) check_listed(self, t, i, rows[i]);
}

static void play_erase(player *self)
{
    int t = (int)draw(self, TABLES);
    size_t rows[MAX_LISTED], count = draw_listed(self, rows);
    erase_own(self->store, TABLE_SPECS[t].name, listed.ids, count);
    for (size_t i = 0; i < count; i++) reference_erase(&self->tables[t], rows[i]);
}

static void draw_fields(player *self, float *given, double *modelled, size_t count, bool is_signed)
{
    for (size_t i = 0; i < count; i++) {
        float value = draw_value(self);
        modelled[i] = given[i] = is_signed ? value : fabsf(value);
    }
}

static void play_write(player *self)
{
    int t = (int)draw(self, TABLES);
    reference_table *table = &self->tables[t];
    size_t state_dim = reference_state_dim(table);
    size_t rows[MAX_LISTED], count = draw_listed(self, rows), own = 0;
    ebb_rows given = {.size = sizeof given, .values = listed.values};
    given.state = draw(self, 2) ? listed.state : NULL;
    given.counts = draw(self, 2) ? listed.counts : NULL;
    given.scores = draw(self, 2) ? listed.scores : NULL;
    for (size_t i = 0; i < count; i++) {
        reference_row *row = reference_use(table, rows[i], self->now);
        row->admitted = true;
        listed.ids[own] = self->ids[rows[i]];
        draw_fields(self, &listed.values[own * table->dim], row->values, table->dim, true);
        if (given.state)
            draw_fields(self, &listed.state[own * state_dim], row->state, state_dim, false);
        if (given.counts) draw_fields(self, &listed.counts[own], &row->count, 1, false);
        if (given.scores) draw_fields(self, &listed.scores[own], &row->score, 1, true);
        own += self->owners[rows[i]] == self->rank;
    }
    assert_ok(ebb_write(self->store, TABLE_SPECS[t].name, listed.ids, own, &given));
}

static void check_items(player *self, int t)
{
    bool seen[REFERENCE_ROWS] = {false};
    size_t capacity = 1 + draw(self, MAX_LISTED), count = 0;
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        assert_ok(ebb_items(self->store, TABLE_SPECS[t].name, &cursor, capacity, listed.ids,
                            &ALL_FIELDS, &count));
        assert_in_range(count, !cursor.done, capacity);
        for (size_t i = 0, row; i < count; i++) {
            for (row = 0; self->ids[row] != listed.ids[i]; row++)
                assert_true(row + 1 < REFERENCE_ROWS);
            assert_false(seen[row]);
            seen[row] = true;
            check_listed(self, t, i, row);
        }
    }
    for (size_t row = 0; row < REFERENCE_ROWS; row++)
        assert_int_equal(seen[row], own_row(self, t, row)->exists);
}

static void play_items(player *self)
{
    check_items(self, (int)draw(self, TABLES));
}

/* ---- The other calls ---- */

static void play_step(player *self)
{
    if (self->now.step > 1) self->now.time += (double)draw(self, 100);
    step_at(self->store, self->now.time);
    self->now.step++;
}

static void play_evict(player *self)
{
    assert_ok(ebb_evict(self->store));
}

static void play_set_lr(player *self)
{
    size_t chosen = draw(self, TABLES + 1);
    double lr = (double)draw(self, 8) / 128;
    assert_ok(ebb_set_lr(self->store, lr, chosen < TABLES ? TABLE_SPECS[chosen].name : NULL));
    for (size_t t = 0; t < TABLES; t++)
        if (t == chosen || chosen == TABLES) self->tables[t].lr = lr;
}

/* ---- Setting up ---- */

/* New rows depend on the seed, the table's name and the id alone, so any store can supply them. */
static float *initial_values(const player *self, const struct table_spec *spec)
{
    ebb_store *other = open_store("{threads: 1, tables: [{name: %s, dim: %u, dtype: %s}]}",
                                  spec->name, spec->dim, spec->dtype);
    simple_call call = call_of(other, spec->name, self->ids, REFERENCE_ROWS);
    assert_ok(call_forward(&call, other));
    float *values = call.output.pooled;
    call.output.pooled = NULL;
    call_free(&call);
    close_store(other);
    return values;
}

static void add_table(player *self, int t, int optimizer, text *yaml)
{
    static const char *const names[OPTIMIZERS] = {"sgd", "adagrad", "rowwise_adagrad", "adam",
                                                  "partial_rowwise_adam"};
    const struct table_spec *spec = &TABLE_SPECS[t];
    reference_table *table = &self->tables[t];
    table->dim = spec->dim;
    table->optimizer = optimizer;
    table->lr = 0.03;
    table->weight_decay = spec->weight_decay;
    table->admit_after = spec->admit_after;
    table->half_life = spec->half_life;
    table->initial = initial_values(self, spec);
    text_append(yaml, "- {name: %s, dim: %u, dtype: %s, features: [", spec->name, spec->dim,
                spec->dtype);
    for (int f = 0; f < FEATURES; f++)
        if (FEATURE_SPECS[f].table == t)
            text_append(yaml, "{name: %s, pooling: %s},", FEATURE_SPECS[f].name,
                        FEATURE_SPECS[f].pooling);
    text_append(yaml, "], optimizer: {type: %s, lr: %g, eps: %g, weight_decay: %g},",
                names[optimizer], table->lr, REFERENCE_EPS, spec->weight_decay);
    text_append(yaml, " eviction: {order: %s, admit_after: %g", spec->order, spec->admit_after);
    if (spec->half_life > 0) text_append(yaml, ", half_life: %g steps", spec->half_life);
    text_append(yaml, "}}\n");
}

static player *create_player(const scenario *plan)
{
    player *self = zeroed(1, sizeof *self);
    self->seed = plan->seed;
    self->rank = plan->comm ? plan->comm->rank : 0;
    self->ranks = plan->comm ? plan->comm->world_size : 1;
    self->now.step = 1;
    /* The hottest ids are those that a hash table might reserve, and those that hash to such. */
    const uint64_t special[] = {0, -1, -2, -3, -4, UINT64_C(1) << 63, id_of_hash(UINT64_MAX)};
    for (size_t row = 0; row < REFERENCE_ROWS; row++)
        self->ids[row] = row < COUNT_OF(special) ? special[row] : random_next(&self->seed);

    text tables = {0};
    for (int t = 0; t < TABLES; t++)
        add_table(self, t, plan->optimizer < OPTIMIZERS ? plan->optimizer : t, &tables);
    char *yaml = NULL;
    assert_ok(text_finish(&tables, &yaml));
    self->store = open_store_with(&(ebb_open_options){.comm = plan->comm},
                                  "threads: %d\neviction: %s\ntables:\n%s", plan->threads,
                                  plan->eviction, yaml);
    free(yaml);
    assert_ok(ebb_owner(self->store, self->ids, REFERENCE_ROWS, self->owners));
    return self;
}

scenario_result scenario_run(const scenario *plan)
{
    static const struct {
        void (*play)(player *);
        size_t percent;
    } moves[] = {{play_forward, 26}, {play_backward, 20}, {play_step, 24}, {play_lookup, 7},
                 {play_release, 3},  {play_read, 5},      {play_write, 5}, {play_erase, 5},
                 {play_items, 2},    {play_evict, 1},     {play_set_lr, 2}};
    player *self = create_player(plan);
    for (int call = 0; call < plan->calls; call++) {
        size_t move = 0;
        for (size_t drawn = draw(self, 100); drawn >= moves[move].percent; move++)
            drawn -= moves[move].percent;
        moves[move].play(self);
    }
    assert_int_equal(stats_of(self->store).open_batches, self->open_count);

    scenario_result result = {0};
    for (int t = 0; t < TABLES; t++) {
        check_items(self, t);
        result.disk_reads += stats_of_table(self->store, TABLE_SPECS[t].name).disk_reads;
        free(self->tables[t].initial);
    }
    result.digest = self->digest;
    assert_ok(ebb_close(self->store, true));
    for (size_t i = 0; i < self->open_count; i++) free_call(&self->open[i]);
    free(self);
    return result;
}
