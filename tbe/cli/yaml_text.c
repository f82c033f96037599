/* Prints a description of settings as YAML, for people to read. JSON is YAML, so libyaml loads the
 * description and emits it again, and this file only chooses each node's style. */
#include "tbe/cli/commands.h"
#include "tbe/config/words.h"

#include <string.h>
#include <yaml.h>

/* A list or a map with more nodes than this is spread over lines. */
enum { MAX_FLOW_NODES = 13, NO_LINE_WIDTH = -1 };

/* Returns how many nodes the subtree has. */
static size_t restyle(yaml_document_t *document, int index)
{
    /* Users' own text keeps its quotes, so that no reader takes the name "no" for a boolean. */
    static const char *const free_text_keys[] = {"name", "path", "scratch", NULL};
    yaml_node_t *node = yaml_document_get_node(document, index);
    size_t nodes = 1;
    if (node->type == YAML_SCALAR_NODE) {
        node->data.scalar.style = YAML_ANY_SCALAR_STYLE;
    } else if (node->type == YAML_SEQUENCE_NODE) {
        for (const yaml_node_item_t *item = node->data.sequence.items.start;
             item < node->data.sequence.items.top; item++)
            nodes += restyle(document, *item);
        if (nodes > MAX_FLOW_NODES) node->data.sequence.style = YAML_BLOCK_SEQUENCE_STYLE;
    } else {
        for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
             pair < node->data.mapping.pairs.top; pair++) {
            const yaml_char_t *key = yaml_document_get_node(document, pair->key)->data.scalar.value;
            nodes += restyle(document, pair->key);
            bool is_free_text = word_index((const char *)key, free_text_keys) >= 0;
            nodes += is_free_text ? 1 : restyle(document, pair->value);
        }
        if (nodes > MAX_FLOW_NODES) node->data.mapping.style = YAML_BLOCK_MAPPING_STYLE;
    }
    return nodes;
}

static int append_emitted(void *out, unsigned char *bytes, size_t count)
{
    text_append_bytes(out, bytes, count);
    return true;
}

status append_as_yaml(text *out, const char *json)
{
    yaml_parser_t parser = {0};
    yaml_emitter_t emitter = {0};
    yaml_document_t document;
    bool done = yaml_parser_initialize(&parser) && yaml_emitter_initialize(&emitter);
    if (done) {
        yaml_parser_set_input_string(&parser, (const unsigned char *)json, strlen(json));
        yaml_emitter_set_output(&emitter, append_emitted, out);
        yaml_emitter_set_unicode(&emitter, true);
        yaml_emitter_set_width(&emitter, NO_LINE_WIDTH);
        done = yaml_parser_load(&parser, &document);
    }
    if (done) {
        restyle(&document, 1);
        done = yaml_emitter_dump(&emitter, &document); /* which frees the document */
    }
    yaml_emitter_delete(&emitter);
    yaml_parser_delete(&parser);
    /* The JSON is the library's own, so only an allocation can fail. */
    return done ? STATUS_OK : FAIL(STATUS_NO_MEMORY, "out of memory while printing the settings");
}
