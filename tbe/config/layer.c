#include "tbe/config/layer.h"

#include "tbe/config/words.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_KEY_BYTES = 64 };

/* Reads into one scope. */
typedef struct reader {
    ebb_config *config;
    const document *tree;
    uint32_t source;
    layer *whole;
    scope *into;
    unsigned place;
    const char *table; /* for messages. Empty while a table's name is not known */
} reader;

#define REFUSE_AT(in, at, key, ...)                                                                \
    REFUSE((in)->config, origin_of(in, at), (in)->table, key, __VA_ARGS__)

static origin origin_of(const reader *in, const node *at)
{
    return (origin){in->source, at->line};
}

static const node *first_child(const reader *in, const node *parent)
{
    return document_node(in->tree, parent->child);
}

static const node *next_node(const reader *in, const node *sibling)
{
    return document_node(in->tree, sibling->next);
}

/* Frees `problem`. */
static status refuse_with(const reader *in, const node *at, config_key key, text *problem)
{
    char *message;
    TRY(text_finish(problem, &message));
    status result = REFUSE_AT(in, at, key, "%s", message);
    free(message);
    return result;
}

static void append_found(text *out, const node *found, const char *string)
{
    if (found->kind == NODE_NULL)
        text_append(out, "nothing");
    else if (found->kind != NODE_SCALAR)
        text_append(out, found->kind == NODE_MAP ? "a map" : "a list");
    else if (strlen(string) > 80)
        text_append(out, "a text of %zu bytes", strlen(string));
    else
        text_append_json(out, string);
}

static status refuse_value(const reader *in, const node *value, config_key key)
{
    const key_rule *rule = &key_rules[key];
    nearest_name nearest = {.typed = document_text(in->tree, value)};
    for (const char *const *choice = rule->choices; choice && *choice; choice++)
        nearest_name_offer(&nearest, *choice);
    if (rule->zero_word) nearest_name_offer(&nearest, rule->zero_word);
    text problem = {0};
    text_append(&problem, "expected ");
    key_append_expected(&problem, key);
    text_append(&problem, ", but got ");
    append_found(&problem, value, nearest.typed);
    if (nearest.name) text_append(&problem, ". Did you mean %s?", nearest.name);
    return refuse_with(in, value, key, &problem);
}

static status refuse_key(const reader *in, const node *at, config_key section, const char *typed)
{
    text problem = {0};
    text_append(&problem, "unknown key ");
    append_found(&problem, &(node){.kind = NODE_SCALAR}, typed);
    text_append(&problem, ".");
    if (typed[strspn(typed, "0123456789")] == '\0' || typed[strspn(typed, "0123456789")] == '%')
        text_append(&problem, " Write numbers with no comma, as 0.5 or 10_000.");
    key_append_advice(&problem, section, in->place, typed);
    return refuse_with(in, at, in->place == IN_FEATURE ? KEY_FEATURES : section, &problem);
}

static bool is_valid_name(const char *name)
{
    return *name && strlen(name) <= MAX_NAME_BYTES && is_printable_text(name);
}

static bool in_range(const key_rule *rule, double value)
{
    return value >= rule->least && value <= rule->most;
}

static bool parse_device(const key_rule *rule, const char *string, int *device)
{
    uint64_t index = 0;
    *device = -1;
    if (word_equals(string, "cpu")) return true;
    if (!word_equals(string, "cuda") &&
        !(word_starts_with(string, "cuda:") && parse_count(string + strlen("cuda:"), &index)))
        return false;
    *device = (int)index;
    return in_range(rule, (double)index);
}

static const char *const off_words[] = {"off", "false", "no", NULL};
static const char *const on_words[] = {"on", "true", "yes", NULL};

static bool parse_scalar(const key_rule *rule, const char *string, given *value)
{
    if (rule->zero_word && word_equals(string, rule->zero_word)) return true;
    switch (rule->kind) {
    case KIND_NAME:
        return is_valid_name(string);
    case KIND_PATH:
        return *string && is_printable_text(string);
    case KIND_DEVICE:
        return parse_device(rule, string, &value->choice);
    case KIND_CHOICE:
        return (value->choice = word_index(string, rule->choices)) >= 0;
    case KIND_CHOICES: {
        int index = word_index(string, rule->choices);
        if (index >= 0) value->count |= UINT64_C(1) << index;
        return index >= 0;
    }
    case KIND_SWITCH:
        value->on = word_index(string, on_words) >= 0;
        return value->on || word_index(string, off_words) >= 0;
    case KIND_COUNT:
        return parse_count(string, &value->count) && in_range(rule, (double)value->count);
    case KIND_NUMBER:
        return parse_number(string, &value->number) && in_range(rule, value->number);
    case KIND_BYTES:
        return parse_size(string, &value->size) && in_range(rule, value->size.value) &&
               !value->size.is_fraction;
    case KIND_SIZE:
        return parse_size(string, &value->size) && in_range(rule, value->size.value) &&
               (!value->size.is_fraction || value->size.value <= 1);
    default:
        return parse_duration(string, &value->span) && in_range(rule, value->span.length) &&
               (rule->kind == KIND_DURATION || value->span.unit == UNIT_SECONDS);
    }
}

/* Expands ~/, since no shell has seen the path, and a folder named ~ is never meant. */
static status add_path(ebb_config *config, const char *path, uint32_t *offset)
{
    const char *home = getenv("HOME");
    if (!home || !word_starts_with(path, "~/")) return draft_add_string(config, path, offset);
    *offset = (uint32_t)config->strings.used;
    TRY(pool_append(&config->strings, home, strlen(home)));
    return pool_append(&config->strings, path + 1, strlen(path));
}

static given *mark_set(const reader *in, config_key key, const node *at)
{
    given *value = &in->into->values[key];
    memset(value, 0, sizeof *value);
    value->is_set = true;
    value->from = origin_of(in, at);
    return value;
}

static status read_scalar(const reader *in, config_key key, const node *value)
{
    const key_rule *rule = &key_rules[key];
    const char *string = document_text(in->tree, value);
    given *read = mark_set(in, key, value);
    if (rule->kind == KIND_PATH && value->kind == NODE_NULL) return STATUS_OK;
    if (value->kind != NODE_SCALAR || !parse_scalar(rule, string, read))
        return refuse_value(in, value, key);
    if (rule->kind == KIND_PATH) return add_path(in->config, string, &read->string);
    return rule->kind == KIND_NAME ? draft_add_string(in->config, string, &read->string)
                                   : STATUS_OK;
}

static status read_choices(const reader *in, config_key key, const node *list)
{
    if (list->kind != NODE_LIST || !list->child) return read_scalar(in, key, list);
    key_rule of_entry = key_rules[key];
    of_entry.zero_word = NULL;
    given *read = mark_set(in, key, list);
    for (const node *entry = first_child(in, list); entry; entry = next_node(in, entry))
        if (entry->kind != NODE_SCALAR ||
            !parse_scalar(&of_entry, document_text(in->tree, entry), read))
            return refuse_value(in, entry, key);
    return STATUS_OK;
}

static status read_value(const reader *in, config_key key, const node *value);

static bool is_merge_key(const reader *in, const node *name)
{
    return strcmp(document_text(in->tree, name), "<<") == 0;
}

/* Fills entries[key] with each key's node in `map`, or else in what it merges, where an earlier one
 * wins. Stops at an unknown or repeated key, unless `lenient`. */
static status find_entries(const reader *in, config_key section, const node *map, bool lenient,
                           const node **entries)
{
    const node *own[KEY_COUNT] = {0};
    for (const node *name = first_child(in, map); name; name = next_node(in, next_node(in, name))) {
        if (is_merge_key(in, name)) continue;
        const char *typed = document_text(in->tree, name);
        config_key key = key_find(section, in->place, typed);
        if (key == KEY_ROOT && !lenient) return refuse_key(in, name, section, typed);
        if (own[key] && !lenient)
            return REFUSE_AT(in, name, key, "given twice; the first is on line %u", own[key]->line);
        own[key] = name;
        if (!entries[key]) entries[key] = name;
    }
    for (const node *name = first_child(in, map); name; name = next_node(in, next_node(in, name))) {
        if (!is_merge_key(in, name)) continue;
        const node *value = next_node(in, name);
        bool is_list = value->kind == NODE_LIST;
        for (const node *merged = is_list ? first_child(in, value) : value; merged;
             merged = is_list ? next_node(in, merged) : NULL) {
            if (merged->kind != NODE_MAP)
                return REFUSE_AT(in, merged, section, "<< takes a map, or a list of maps");
            TRY(find_entries(in, section, merged, lenient, entries));
        }
    }
    return STATUS_OK;
}

static status read_map(const reader *in, config_key section, const node *map)
{
    const node *entries[KEY_COUNT] = {0};
    TRY(find_entries(in, section, map, false, entries));
    for (config_key key = section + 1; key < KEY_COUNT; key++)
        if (entries[key]) TRY(read_value(in, key, next_node(in, entries[key])));
    return STATUS_OK;
}

static status read_section(const reader *in, config_key key, const node *value)
{
    key_kind kind = key_rules[key].kind;
    given *section = mark_set(in, key, value);
    section->on = kind != KIND_CONDITIONS || value->child;
    if (value->kind == NODE_MAP) return read_map(in, key, value);
    if (value->kind == NODE_NULL) return STATUS_OK;
    if (kind == KIND_TYPED_SECTION && value->kind == NODE_SCALAR)
        return read_scalar(in, key + 1, value);
    const char *word = document_text(in->tree, value);
    if (kind == KIND_TRIGGER && word_index(word, on_words) >= 0) return STATUS_OK;
    section->on = false;
    bool can_be_off = kind == KIND_TRIGGER || kind == KIND_CONDITIONS;
    return can_be_off && word_index(word, off_words) >= 0 ? STATUS_OK
                                                          : refuse_value(in, value, key);
}

static status read_feature(const reader *table, const node *entry)
{
    scope keys = {0};
    reader in = *table;
    in.into = &keys;
    in.place = IN_FEATURE;
    if (entry->kind == NODE_MAP)
        TRY(read_map(&in, KEY_ROOT, entry));
    else if (entry->kind == NODE_SCALAR)
        TRY(read_scalar(&in, KEY_NAME, entry));
    if (!keys.values[KEY_NAME].is_set)
        return REFUSE_AT(&in, entry, KEY_FEATURES, "expected a name, or a map with a name");
    given_feature feature = {keys.values[KEY_NAME], keys.values[KEY_POOLING]};
    return pool_append(&in.config->features, &feature, sizeof feature);
}

static status read_features(const reader *in, const node *list)
{
    if (list->kind != NODE_LIST || !list->child) return refuse_value(in, list, KEY_FEATURES);
    given *read = mark_set(in, KEY_FEATURES, list);
    read->features.first = (uint32_t)(in->config->features.used / sizeof(given_feature));
    for (const node *entry = first_child(in, list); entry; entry = next_node(in, entry)) {
        if (++read->features.count > MAX_FEATURES)
            return REFUSE_AT(in, entry, KEY_FEATURES, "too many features: the limit is %d",
                             MAX_FEATURES);
        TRY(read_feature(in, entry));
    }
    return STATUS_OK;
}

static reader table_reader(const reader *top, scope *table, const char *name)
{
    reader in = *top;
    in.into = table;
    in.place = IN_TABLE;
    in.table = name;
    return in;
}

static status read_table(const reader *top, const node *entry)
{
    if (entry->kind != NODE_MAP) return refuse_value(top, entry, KEY_TABLES);
    if (layer_table_count(top->whole) == MAX_TABLES)
        return REFUSE_AT(top, entry, KEY_TABLES, "too many tables: the limit is %d", MAX_TABLES);
    scope table = {0};
    reader in = table_reader(top, &table, "");
    /* The name comes first, so that every other message can give it. */
    const node *entries[KEY_COUNT] = {0};
    TRY(find_entries(&in, KEY_ROOT, entry, true, entries));
    const char *name =
        entries[KEY_NAME] ? document_text(in.tree, next_node(&in, entries[KEY_NAME])) : "";
    if (is_valid_name(name)) in.table = name;
    TRY(read_map(&in, KEY_ROOT, entry));
    if (!table.values[KEY_NAME].is_set)
        return REFUSE_AT(&in, entry, KEY_ROOT, "a table needs a name");
    const scope *twin = layer_find_table(in.config, in.whole, name);
    if (twin)
        return REFUSE_AT(&in, entry, KEY_ROOT, "given twice; the first is on line %u",
                         twin->values[KEY_NAME].from.line);
    return pool_append(&in.whole->tables, &table, sizeof table);
}

static status read_tables(const reader *in, const node *list)
{
    if (list->kind != NODE_LIST && list->kind != NODE_NULL)
        return refuse_value(in, list, KEY_TABLES);
    for (const node *entry = first_child(in, list); entry; entry = next_node(in, entry))
        TRY(read_table(in, entry));
    return STATUS_OK;
}

static status read_value(const reader *in, config_key key, const node *value)
{
    if (key == KEY_TABLES) return read_tables(in, value);
    if (key == KEY_FEATURES) return read_features(in, value);
    if (key_rules[key].kind == KIND_CHOICES) return read_choices(in, key, value);
    return key_is_section(key) ? read_section(in, key, value) : read_scalar(in, key, value);
}

/* Sets *key to the longest known prefix of a dotted key. Returns false if a piece is unknown, and
 * `part` then holds that piece. */
static bool follow_key(const char *dotted, unsigned place, config_key *key, char *part)
{
    for (*key = KEY_ROOT;; dotted++) {
        size_t length = strcspn(dotted, ".");
        (void)snprintf(part, MAX_KEY_BYTES, "%.*s", (int)MIN(length, MAX_KEY_BYTES), dotted);
        config_key found = key_find(*key, place, part);
        if (found == KEY_ROOT) return false;
        *key = found;
        dotted += length;
        if (!*dotted) return true;
    }
}

bool is_table_key(const char *dotted_key)
{
    config_key key;
    char part[MAX_KEY_BYTES];
    return follow_key(dotted_key, IN_TABLE, &key, part);
}

static status read_dotted(const reader *in, const char *dotted_key, const node *value)
{
    config_key key = KEY_ROOT;
    char part[MAX_KEY_BYTES];
    if (dotted_key && !follow_key(dotted_key, in->place, &key, part))
        return refuse_key(in, value, key, part);
    for (config_key above = key_rules[key].parent; above != KEY_ROOT;
         above = key_rules[above].parent)
        mark_set(in, above, value)->on = true;
    return read_value(in, key, value);
}

status layer_read(ebb_config *config, const document *tree, uint32_t source, layer_target target,
                  layer *read)
{
    reader top = {config, tree, source, read, &read->top, AT_TOP, NULL};
    const node *root = document_node(tree, tree->root);
    if (!target.table) return read_dotted(&top, target.dotted_key, root);

    if (!is_valid_name(target.table))
        return REFUSE(config, origin_of(&top, root), "", KEY_NAME, "expected %s",
                      key_rules[KEY_NAME].expected);
    scope table = {0};
    reader in = table_reader(&top, &table, target.table);
    TRY(read_dotted(&in, target.dotted_key, root));
    const char *renamed = scope_name(config, &table);
    if (renamed && strcmp(renamed, target.table) != 0)
        return REFUSE_AT(&in, root, KEY_NAME, "a table cannot be renamed");
    TRY(draft_add_string(config, target.table, &mark_set(&in, KEY_NAME, root)->string));
    return pool_append(&read->tables, &table, sizeof table);
}
