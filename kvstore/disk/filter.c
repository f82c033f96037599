#include "kvstore/disk/filter.h"

#include "kvstore/row/hash.h"

/* One bit in each word of a line, at 12 bits a key: about 0.5% false positives a layer. */
enum { LINE_WORDS = 8, LINE_BYTES = 64, BITS_PER_KEY = 12 };

static uint64_t key_of(uint32_t table, uint64_t hash)
{
    return hash_of_id(hash + table * UINT64_C(0x9e3779b97f4a7c15));
}

static uint64_t *line_of(const slab *layer, uint64_t key)
{
    return (uint64_t *)layer->base + multiply_high(key, layer->committed / LINE_BYTES) * LINE_WORDS;
}

static uint64_t bit_in_word(uint64_t key, int word)
{
    uint64_t pattern = key * UINT64_C(0xd6e8feb86659fd93);
    return UINT64_C(1) << (pattern >> (16 + 6 * word) & 63);
}

void filter_free(row_filter *filter)
{
    for (int i = 0; i < FILTER_MAX_LAYERS; i++) slab_free(&filter->layers[i]);
}

size_t filter_bytes_for(const row_filter *filter, uint64_t keys)
{
    return MIN(keys / 8 * BITS_PER_KEY, filter->byte_limit);
}

status filter_reserve(row_filter *filter)
{
    size_t size = CLAMP(filter->byte_limit / 16, 4 * KIB, MIB);
    if (filter->layer_count) {
        size_t last = filter->layers[filter->layer_count - 1].committed;
        if (filter->keys_in_last * BITS_PER_KEY < last * 8) return STATUS_OK;
        size = MIN(4 * last, MAX(last, filter->byte_limit / 8));
        if (filter->bytes + size > filter->byte_limit || filter->layer_count == FILTER_MAX_LAYERS)
            return STATUS_OK;
    }
    slab *layer = &filter->layers[filter->layer_count];
    TRY(slab_grow(layer, size));
    filter->bytes += layer->committed;
    filter->layer_count++;
    filter->keys_in_last = 0;
    return STATUS_OK;
}

bool filter_may_hold(const row_filter *filter, uint32_t table, uint64_t hash)
{
    uint64_t key = key_of(table, hash);
    for (int i = filter->layer_count - 1; i >= 0; i--) {
        const uint64_t *line = line_of(&filter->layers[i], key);
        uint64_t missing = 0;
        for (int word = 0; word < LINE_WORDS; word++)
            missing |= ~line[word] & bit_in_word(key, word);
        if (!missing) return true;
    }
    return false;
}

void filter_add(row_filter *filter, uint32_t table, uint64_t hash)
{
    if (filter_may_hold(filter, table, hash)) return;
    uint64_t key = key_of(table, hash);
    uint64_t *line = line_of(&filter->layers[filter->layer_count - 1], key);
    for (int word = 0; word < LINE_WORDS; word++) line[word] |= bit_in_word(key, word);
    filter->keys_in_last++;
}

void filter_prefetch(const row_filter *filter, uint32_t table, uint64_t hash)
{
    for (int i = 0; i < filter->layer_count; i++)
        __builtin_prefetch(line_of(&filter->layers[i], key_of(table, hash)));
}
