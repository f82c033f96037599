/* YAML text as a tree, within fixed limits. It knows nothing of ebbkv's keys. */
#pragma once

#include "kvstore/base/text.h"

enum {
    DOCUMENT_MAX_BYTES = 16 << 20,
    DOCUMENT_MAX_DEPTH = 32,      /* with aliases written out */
    DOCUMENT_MAX_NODES = 1000000, /* with aliases written out */
    DOCUMENT_MAX_ANCHORS = 1024,
    DOCUMENT_MAX_SCALAR_BYTES = 4096
};

typedef enum node_kind { NODE_NULL, NODE_SCALAR, NODE_LIST, NODE_MAP } node_kind;

/* A map's children are its keys and values in turn. An alias shares its anchor's children. */
typedef struct node {
    node_kind kind;
    uint32_t line;
    uint32_t text;        /* an offset into the document's strings */
    uint32_t child, next; /* indexes of nodes. 0: none */
    uint32_t weight;      /* nodes in this subtree, with aliases written out */
    uint32_t height;
} node;

/* Zero it to start. Free it whether or not parsing succeeds. */
typedef struct document {
    buffer nodes;
    uint32_t node_count;
    text strings; /* each ended by a NUL */
    uint32_t root;
    uint32_t error_line; /* after STATUS_BAD_CONFIG. 0: the text as a whole */
} document;

status document_parse(document *tree, const char *yaml, size_t length);
void document_free(document *tree);

/* NULL for index 0. */
static inline const node *document_node(const document *tree, uint32_t index)
{
    return index ? (const node *)tree->nodes.data + index : NULL;
}

/* Empty for a list or a map. */
static inline const char *document_text(const document *tree, const node *scalar)
{
    return (const char *)tree->strings.bytes.data + scalar->text;
}
