#include "tests/support/stores.h"

#include <stdio.h>
#include <string.h>

ebb_status try_open(ebb_store **store, const ebb_open_options *options, const char *format, ...)
{
    char *yaml = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&yaml, format, arguments);
    va_end(arguments);
    assert_true(length >= 0);

    ebb_open_options sized = options ? *options : (ebb_open_options){0};
    sized.size = sizeof sized;
    ebb_config *config = NULL;
    *store = NULL;
    ebb_status result = ebb_config_create(&config);
    if (result == EBB_OK) result = ebb_config_parse(config, yaml);
    if (result == EBB_OK) result = ebb_open(config, &sized, store);
    ebb_config_destroy(config);
    free(yaml);
    return result;
}

void close_store(ebb_store *store)
{
    assert_ok(ebb_close(store, false));
}

uint64_t *id_range(uint64_t first, size_t count)
{
    uint64_t *ids = zeroed(count, sizeof *ids);
    for (size_t i = 0; i < count; i++) ids[i] = first + i;
    return ids;
}

static ebb_feature_info feature_named(ebb_store *store, const char *name)
{
    ebb_feature_info info = {.size = sizeof info};
    size_t index = 0;
    do assert_ok(ebb_feature_at(store, index++, &info));
    while (strcmp(info.name, name) != 0);
    return info;
}

static ebb_table_info table_named(ebb_store *store, const char *name)
{
    ebb_table_info info = {.size = sizeof info};
    size_t index = 0;
    do assert_ok(ebb_table_at(store, index++, &info));
    while (strcmp(info.name, name) != 0);
    return info;
}

simple_call call_of_range(ebb_store *store, const char *feature, uint64_t first, size_t count)
{
    ebb_feature_info info = feature_named(store, feature);
    const char **names = zeroed(1, sizeof *names);
    names[0] = info.name;
    size_t floats = count * info.dim;
    return (simple_call){.input = {.size = sizeof(ebb_input),
                                   .ids = id_range(first, count),
                                   .num_ids = count,
                                   .offsets = (int64_t *)id_range(0, count + 1),
                                   .num_offsets = count + 1,
                                   .features = names,
                                   .num_features = 1},
                         .output = {.size = sizeof(ebb_output),
                                    .pooled = zeroed(floats, sizeof(float)),
                                    .pooled_len = floats},
                         .gradient = {.size = sizeof(ebb_gradient),
                                      .pooled = zeroed(floats, sizeof(float)),
                                      .pooled_len = floats}};
}

simple_call call_of(ebb_store *store, const char *feature, const uint64_t *ids, size_t count)
{
    simple_call call = call_of_range(store, feature, 0, count);
    if (count) memcpy((void *)call.input.ids, ids, count * sizeof *ids);
    return call;
}

void call_free(simple_call *call)
{
    free((void *)call->input.ids);
    free((void *)call->input.offsets);
    free((void *)call->input.features);
    free(call->output.pooled);
    free((void *)call->gradient.pooled);
}

ebb_status call_forward(simple_call *call, ebb_store *store)
{
    ebb_status result = ebb_forward(store, &call->input, &call->output, &call->gradient.batch);
    if (result != EBB_OK || !call->input.num_ids) return result;
    size_t dim = call->output.pooled_len / call->input.num_ids;
    float *gradient = (float *)call->gradient.pooled;
    for (size_t i = 0; i < call->input.num_ids; i++) {
        uint64_t seed = call->input.ids[i];
        float goal = random_float(&seed);
        for (size_t at = i * dim; at < (i + 1) * dim; at++)
            gradient[at] = call->output.pooled[at] - goal;
    }
    call->digest = digest_bytes(0, call->output.pooled, call->output.pooled_len * sizeof(float));
    return EBB_OK;
}

ebb_status call_train(simple_call *call, ebb_store *store)
{
    ebb_status result = call_forward(call, store);
    return result == EBB_OK ? ebb_backward(store, &call->gradient, 1, 1) : result;
}

static uint64_t train_once(simple_call call, ebb_store *store)
{
    assert_ok(call_train(&call, store));
    call_free(&call);
    return call.digest;
}

uint64_t train_ids(ebb_store *store, const char *feature, const uint64_t *ids, size_t count)
{
    return train_once(call_of(store, feature, ids, count), store);
}

uint64_t train_range(ebb_store *store, const char *feature, uint64_t first, size_t count)
{
    return train_once(call_of_range(store, feature, first, count), store);
}

bool step_at(ebb_store *store, double now)
{
    bool round_started = false;
    assert_ok(ebb_step(store, &now, &round_started));
    return round_started;
}

void step_until_a_round_starts(ebb_store *store)
{
    for (int steps = 0; !step_at(store, 0); steps++) assert_true(steps < 1000);
}

ebb_store_stats stats_of(ebb_store *store)
{
    ebb_store_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats(store, &stats));
    return stats;
}

ebb_table_stats stats_of_table(ebb_store *store, const char *table)
{
    ebb_table_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats_table(store, table, &stats));
    return stats;
}

ebb_round_stats stats_of_round(ebb_store *store, size_t index)
{
    ebb_round_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats_round(store, index, &stats));
    return stats;
}

void erase_own(ebb_store *store, const char *table, const uint64_t *ids, size_t count)
{
    ebb_store_stats stats = stats_of(store);
    uint64_t *own = zeroed(count, sizeof *own);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (hash_owner(hash_of_id(ids[i]), (uint32_t)stats.world_size) == (uint32_t)stats.rank)
            own[kept++] = ids[i];
    assert_ok(ebb_erase(store, table, own, kept));
    free(own);
}

size_t count_found(ebb_store *store, const char *table, uint64_t first, size_t count)
{
    uint64_t *ids = id_range(first, count);
    ebb_rows rows = {.size = sizeof rows, .found = zeroed(count, 1)};
    assert_ok(ebb_read(store, table, ids, count, &rows));
    size_t found = 0;
    for (size_t i = 0; i < count; i++) found += rows.found[i];
    free(rows.found);
    free(ids);
    return found;
}

uint64_t digest_bytes(uint64_t digest, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (size - at >= sizeof word)
            memcpy(&word, (const char *)bytes + at, sizeof word);
        else
            memcpy(&word, (const char *)bytes + at, size - at);
        digest = hash_of_id(digest + word + 1);
    }
    return digest;
}

table_contents contents_of(ebb_store *store, const char *table)
{
    enum { CHUNK = 1000 };
    ebb_table_info info = table_named(store, table);
    uint64_t ids[CHUNK], last_steps[CHUNK];
    float counts[CHUNK], scores[CHUNK];
    double last_times[CHUNK];
    uint8_t admitted[CHUNK];
    ebb_rows rows = {.size = sizeof rows,
                     .values = zeroed((size_t)CHUNK * info.dim, sizeof(float)),
                     .state = zeroed((size_t)CHUNK * info.state_dim, sizeof(float)),
                     .counts = counts,
                     .scores = scores,
                     .last_steps = last_steps,
                     .last_times = last_times,
                     .admitted = admitted};
    table_contents contents = {0};
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        size_t count = 0;
        assert_ok(ebb_items(store, table, &cursor, CHUNK, ids, &rows, &count));
        for (size_t i = 0; i < count; i++) {
            double usage[] = {counts[i], scores[i], (double)last_steps[i], last_times[i],
                              admitted[i]};
            uint64_t digest = digest_bytes(ids[i], usage, sizeof usage);
            digest = digest_bytes(digest, rows.values + i * info.dim, info.dim * sizeof(float));
            contents.digest += digest_bytes(digest, rows.state + i * info.state_dim,
                                            info.state_dim * sizeof(float));
        }
        contents.rows += count;
    }
    free(rows.values);
    free(rows.state);
    return contents;
}
