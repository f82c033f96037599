/* Lays a description of settings out as YAML, for people to read. */
#include "tbe/cli/commands.h"
#include "tbe/config/document.h"
#include "tbe/config/words.h"

#include <string.h>

/* A value with more nodes than this is spread over lines. */
enum { MAX_FLOW_NODES = 13 };

static void append_flow(text *out, const document *tree, const node *value, const char *key)
{
    static const char *const free_text_keys[] = {"name", "path", "scratch", NULL};
    if (value->kind == NODE_SCALAR && word_index(key, free_text_keys) >= 0) {
        text_append_json(out, document_text(tree, value));
        return;
    }
    if (value->kind == NODE_SCALAR || value->kind == NODE_NULL) {
        text_append(out, "%s", document_text(tree, value));
        return;
    }
    bool is_map = value->kind == NODE_MAP;
    text_append(out, is_map ? "{" : "[");
    for (const node *at = document_node(tree, value->child); at;
         at = document_node(tree, at->next)) {
        const char *inner_key = is_map ? document_text(tree, at) : "";
        if (is_map) {
            text_append(out, "%s: ", inner_key);
            at = document_node(tree, at->next);
        }
        append_flow(out, tree, at, inner_key);
        if (at->next) text_append(out, ", ");
    }
    text_append(out, is_map ? "}" : "]");
}

/* The first line's indent has been written already. */
static void append_block(text *out, const document *tree, const node *parent, int indent)
{
    bool is_map = parent->kind == NODE_MAP;
    for (const node *at = document_node(tree, parent->child); at;
         at = document_node(tree, at->next)) {
        const char *key = is_map ? document_text(tree, at) : "";
        if (is_map) at = document_node(tree, at->next);
        text_append(out, "%s%s", key, is_map ? ":" : "-");
        bool is_flow = at->weight <= MAX_FLOW_NODES;
        if (is_flow || !is_map)
            text_append(out, " ");
        else
            text_append(out, "\n%*s", indent + 2, "");
        if (is_flow)
            append_flow(out, tree, at, key);
        else
            append_block(out, tree, at, indent + 2);
        if (at->next) text_append(out, "\n%*s", indent, "");
    }
}

status append_as_yaml(text *out, const char *json)
{
    document tree = {0};
    status result = document_parse(&tree, json, strlen(json));
    if (result == STATUS_OK) {
        append_block(out, &tree, document_node(&tree, tree.root), 0);
        text_append(out, "\n");
    }
    document_free(&tree);
    return result;
}
