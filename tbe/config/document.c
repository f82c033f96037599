#include "tbe/config/document.h"

#include "kvstore/base/arith.h"
#include "kvstore/row/hash.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

enum { MAX_TAG_DIRECTIVES = 64 };

typedef struct anchor {
    uint64_t name_hash;
    uint32_t index;
} anchor;

typedef struct builder {
    document *tree;
    const char *yaml;
    size_t length;
    yaml_parser_t parser;
    yaml_event_t event;
    anchor anchors[DOCUMENT_MAX_ANCHORS];
    uint32_t anchor_count;
    uint32_t weight; /* nodes read so far, with aliases written out */
} builder;

static node *node_at(const builder *build, uint32_t index)
{
    return (node *)build->tree->nodes.data + index;
}

static uint32_t line_at(const builder *build, size_t offset)
{
    uint32_t line = 1;
    for (size_t i = 0; i < offset; i++) line += build->yaml[i] == '\n';
    return line;
}

/* JSON that people annotate has them. Returns 0 if no line starts with one. */
static uint32_t line_of_slash_comment(const builder *build)
{
    bool starts_line = true;
    for (size_t i = 0; i + 1 < build->length; i++) {
        const char *at = build->yaml + i;
        if (starts_line && at[0] == '/' && at[1] == '/') return line_at(build, i);
        starts_line = *at == '\n' || (starts_line && *at == ' ');
    }
    return 0;
}

static status syntax_error(builder *build)
{
    const yaml_parser_t *parser = &build->parser;
    if (parser->error == YAML_MEMORY_ERROR || !parser->problem)
        return FAIL(STATUS_NO_MEMORY, "out of memory while reading the config");
    if (parser->error == YAML_READER_ERROR) {
        build->tree->error_line = line_at(build, parser->problem_offset);
        return FAIL(STATUS_BAD_CONFIG, "expected text in UTF-8 or UTF-16: %s", parser->problem);
    }
    build->tree->error_line = (uint32_t)parser->problem_mark.line + 1;
    int next = parser->buffer.pointer < parser->buffer.last ? *parser->buffer.pointer : 0;
    if (next == '\t')
        return FAIL(STATUS_BAD_CONFIG, "not valid YAML: indent with spaces, not tabs");
    if (next == '`') return FAIL(STATUS_BAD_CONFIG, "not valid YAML: remove the backticks");
    status_set_message("not valid YAML: %s", parser->problem);
    if (parser->context)
        status_set_message("%s, %s that starts on line %zu", status_message(), parser->context,
                           parser->context_mark.line + 1);
    /* Text copied from a web page has no-break spaces, which look like plain ones. */
    const char *no_break = memmem(build->yaml, build->length, "\xc2\xa0", 2);
    if (no_break)
        status_set_message("%s. Line %u has a no-break space, where YAML needs a plain one",
                           status_message(), line_at(build, (size_t)(no_break - build->yaml)));
    uint32_t comment = line_of_slash_comment(build);
    if (comment)
        status_set_message("%s. Line %u starts with //, but a comment starts with #",
                           status_message(), comment);
    return STATUS_BAD_CONFIG;
}

static status advance(builder *build)
{
    yaml_event_delete(&build->event);
    if (!yaml_parser_parse(&build->parser, &build->event)) return syntax_error(build);
    build->tree->error_line = (uint32_t)build->event.start_mark.line + 1;
    return STATUS_OK;
}

static status too_deep(void)
{
    return FAIL(STATUS_BAD_CONFIG, "nested too deeply: the limit is %d levels", DOCUMENT_MAX_DEPTH);
}

static status add_node(builder *build, node added, uint32_t *index)
{
    build->weight += added.weight;
    if (build->weight > DOCUMENT_MAX_NODES)
        return FAIL(STATUS_BAD_CONFIG, "too many values: the limit is %d, with aliases written out",
                    DOCUMENT_MAX_NODES);
    document *tree = build->tree;
    TRY(buffer_extend(&tree->nodes, (tree->node_count + 1) * sizeof added));
    added.line = tree->error_line;
    added.next = 0;
    *index = tree->node_count++;
    *node_at(build, *index) = added;
    return STATUS_OK;
}

/* Takes in the anchor and the tag of the node just added. */
static status add_properties(builder *build, const yaml_char_t *name, const yaml_char_t *tag)
{
    static const char *const plain_tags[] = {
        YAML_STR_TAG, YAML_INT_TAG,  YAML_FLOAT_TAG, YAML_MAP_TAG,
        YAML_SEQ_TAG, YAML_BOOL_TAG, YAML_NULL_TAG,  "tag:yaml.org,2002:merge"};
    bool is_plain = !tag;
    for (size_t i = 0; i < COUNT_OF(plain_tags) && !is_plain; i++)
        is_plain = strcmp((const char *)tag, plain_tags[i]) == 0;
    if (!is_plain)
        return FAIL(STATUS_BAD_CONFIG, "expected a plain value, not one tagged %.80s", tag);
    if (!name) return STATUS_OK;
    if (build->anchor_count == DOCUMENT_MAX_ANCHORS)
        return FAIL(STATUS_BAD_CONFIG, "too many anchors: the limit is %d", DOCUMENT_MAX_ANCHORS);
    build->anchors[build->anchor_count++] =
        (anchor){hash_of_string(0, (const char *)name), build->tree->node_count - 1};
    return STATUS_OK;
}

static status read_alias(builder *build, uint32_t depth, uint32_t *index)
{
    const char *name = (const char *)build->event.data.alias.anchor;
    uint64_t name_hash = hash_of_string(0, name);
    for (uint32_t i = build->anchor_count; i-- > 0;) {
        if (build->anchors[i].name_hash != name_hash) continue;
        node target = *node_at(build, build->anchors[i].index);
        if (!target.height) return FAIL(STATUS_BAD_CONFIG, "*%.80s contains itself", name);
        if (depth + target.height > DOCUMENT_MAX_DEPTH) return too_deep();
        return add_node(build, target, index);
    }
    return FAIL(STATUS_BAD_CONFIG, "*%.80s has no anchor &%.80s before it", name, name);
}

static bool spells_null(const char *string)
{
    return !*string || strcmp(string, "~") == 0 || strcasecmp(string, "null") == 0;
}

static status read_scalar(builder *build, uint32_t *index)
{
    const yaml_event_t *event = &build->event;
    const char *string = (const char *)event->data.scalar.value;
    size_t length = event->data.scalar.length;
    if (length > DOCUMENT_MAX_SCALAR_BYTES)
        return FAIL(STATUS_BAD_CONFIG, "a value is too long: the limit is %d bytes",
                    DOCUMENT_MAX_SCALAR_BYTES);
    if (strlen(string) != length) return FAIL(STATUS_BAD_CONFIG, "a value holds a zero byte");
    bool is_null = event->data.scalar.plain_implicit && spells_null(string);
    node scalar = {.kind = is_null ? NODE_NULL : NODE_SCALAR, .weight = 1, .height = 1};
    scalar.text = (uint32_t)build->tree->strings.length;
    text_append_bytes(&build->tree->strings, string, length + 1);
    TRY(build->tree->strings.result);
    TRY(add_node(build, scalar, index));
    return add_properties(build, event->data.scalar.anchor, event->data.scalar.tag);
}

static status read_node(builder *build, uint32_t depth, uint32_t *index);

/* The parent's height stays 0 until its end, so that read_alias can refuse a cycle. */
static status read_children(builder *build, uint32_t depth, uint32_t parent)
{
    uint32_t previous = 0, height = 0;
    for (;;) {
        TRY(advance(build));
        yaml_event_type_t type = build->event.type;
        if (type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT) break;
        uint32_t child = 0;
        TRY(read_node(build, depth + 1, &child));
        *(previous ? &node_at(build, previous)->next : &node_at(build, parent)->child) = child;
        node_at(build, parent)->weight += node_at(build, child)->weight;
        height = MAX(height, node_at(build, child)->height);
        previous = child;
    }
    node_at(build, parent)->height = height + 1;
    return STATUS_OK;
}

static status read_node(builder *build, uint32_t depth, uint32_t *index)
{
    const yaml_event_t *event = &build->event;
    if (depth == DOCUMENT_MAX_DEPTH) return too_deep();
    if (event->type == YAML_ALIAS_EVENT) return read_alias(build, depth, index);
    if (event->type == YAML_SCALAR_EVENT) return read_scalar(build, index);
    bool is_map = event->type == YAML_MAPPING_START_EVENT;
    TRY(add_node(build, (node){.kind = is_map ? NODE_MAP : NODE_LIST, .weight = 1}, index));
    TRY(is_map
            ? add_properties(build, event->data.mapping_start.anchor, event->data.mapping_start.tag)
            : add_properties(build, event->data.sequence_start.anchor,
                             event->data.sequence_start.tag));
    return read_children(build, depth, *index);
}

static status read_stream(builder *build)
{
    document *tree = build->tree;
    uint32_t none;
    text_append_bytes(&tree->strings, "", 1);
    TRY(tree->strings.result);
    TRY(add_node(build, (node){0}, &none));
    TRY(add_node(build, (node){.kind = NODE_NULL}, &tree->root));
    TRY(advance(build));
    for (;;) {
        TRY(advance(build));
        if (build->event.type == YAML_STREAM_END_EVENT) return STATUS_OK;
        TRY(advance(build));
        uint32_t root = 0;
        TRY(read_node(build, 0, &root));
        TRY(advance(build));
        if (node_at(build, root)->kind == NODE_NULL) continue; /* a stray --- */
        tree->error_line = node_at(build, root)->line;
        if (node_at(build, tree->root)->kind != NODE_NULL)
            return FAIL(STATUS_BAD_CONFIG, "expected one YAML document, but a second starts here");
        tree->root = root;
    }
}

/* libyaml takes quadratic time over %TAG lines, before it gives its first event. */
static size_t count_tag_directives(const char *yaml, size_t length)
{
    static const char directive[] = "%TAG";
    size_t count = 0, matched = 0;
    for (size_t i = 0; i < length; i++) {
        if (!yaml[i]) continue; /* half of a UTF-16 character */
        matched = yaml[i] == directive[matched] ? matched + 1 : yaml[i] == '%';
        if (matched == sizeof directive - 1) count++, matched = 0;
    }
    return count;
}

static bool is_json_with_escapes(const char *yaml, size_t length)
{
    size_t start = 0;
    while (start < length && strchr(" \t\r\n\xef\xbb\xbf", yaml[start])) start++;
    return start < length && yaml[start] == '{' && memmem(yaml, length, "\\u", 2);
}

/* The 10 bits that an escape adds, if it is one of the 1024 from `first` on, or else -1. */
static long surrogate_bits(const char *escape, long first)
{
    char digits[5] = "";
    if (strncmp(escape, "\\u", 2) != 0) return -1;
    long bits = strtol(strncat(digits, escape + 2, 4), NULL, 16) - first;
    return bits >= 0 && bits < 0x400 ? bits : -1;
}

/* JSON escapes a character past U+FFFF as two halves, which YAML refuses. Rewrites such pairs in
 * YAML's shorter way, and returns the new length. */
static size_t join_surrogates(char *json, size_t length)
{
    enum { HALF_BYTES = 6 };
    char *to = json;
    for (const char *at = json, *end = json + length; at < end;) {
        long high = surrogate_bits(at, 0xd800);
        long low = high < 0 ? -1 : surrogate_bits(at + HALF_BYTES, 0xdc00);
        if (low >= 0) {
            to += snprintf(to, 2 * HALF_BYTES, "\\U%08lx", 0x10000 + (high << 10 | low));
            at += 2 * HALF_BYTES;
            continue;
        }
        if (*at == '\\' && at + 1 < end) *to++ = *at++;
        *to++ = *at++;
    }
    return (size_t)(to - json);
}

static status parse_yaml(document *tree, const char *yaml, size_t length)
{
    builder build = {.tree = tree, .yaml = yaml, .length = length};
    if (!yaml_parser_initialize(&build.parser)) return syntax_error(&build);
    yaml_parser_set_input_string(&build.parser, (const unsigned char *)yaml, length);
    status result = read_stream(&build);
    yaml_event_delete(&build.event);
    yaml_parser_delete(&build.parser);
    return result;
}

status document_parse(document *tree, const char *yaml, size_t length)
{
    if (length > DOCUMENT_MAX_BYTES)
        return FAIL(STATUS_BAD_CONFIG, "too large for a config: the limit is %d MiB",
                    DOCUMENT_MAX_BYTES >> 20);
    if (count_tag_directives(yaml, length) > MAX_TAG_DIRECTIVES)
        return FAIL(STATUS_BAD_CONFIG, "too many %%TAG lines: the limit is %d", MAX_TAG_DIRECTIVES);
    if (!is_json_with_escapes(yaml, length)) return parse_yaml(tree, yaml, length);
    char *joined;
    TRY(ALLOC(joined, length + 1));
    memcpy(joined, yaml, length);
    status result = parse_yaml(tree, joined, join_surrogates(joined, length));
    free(joined);
    return result;
}

void document_free(document *tree)
{
    buffer_free(&tree->nodes);
    buffer_free(&tree->strings.bytes);
}
