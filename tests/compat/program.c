#include "tests/compat/program.h"

#include <ftw.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <yaml.h>

enum { MAX_TEXT = 256 };

void *guarded_copy(const void *bytes, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(pages != MAP_FAILED);
    assert_int_equal(mprotect(pages + page, page, PROT_NONE), 0);
    return memcpy(pages + page - size, bytes, size);
}

static bool is_scalar(const yaml_node_t *node, const char *text)
{
    return node && node->type == YAML_SCALAR_NODE &&
           strcmp((const char *)node->data.scalar.value, text) == 0;
}

static yaml_node_t *value_of(yaml_document_t *document, const yaml_node_t *map, const char *key)
{
    if (map->type != YAML_MAPPING_NODE) return NULL;
    for (yaml_node_pair_t *pair = map->data.mapping.pairs.start; pair < map->data.mapping.pairs.top;
         pair++)
        if (is_scalar(yaml_document_get_node(document, pair->key), key))
            return yaml_document_get_node(document, pair->value);
    return NULL;
}

static yaml_node_t *entry_of(yaml_document_t *document, const yaml_node_t *list, const char *name)
{
    char *end;
    long index = strtol(name, &end, 10);
    const yaml_node_item_t *items = list->data.sequence.items.start;
    for (long i = 0; i < list->data.sequence.items.top - items; i++) {
        yaml_node_t *entry = yaml_document_get_node(document, items[i]);
        if (*end ? is_scalar(value_of(document, entry, "name"), name) : i == index) return entry;
    }
    return NULL;
}

/* JSON is YAML. */
static void find_scalar(const char *json, const char *path, char found[MAX_TEXT])
{
    yaml_parser_t parser;
    yaml_document_t document;
    assert_true(yaml_parser_initialize(&parser));
    yaml_parser_set_input_string(&parser, (const unsigned char *)json, strlen(json));
    assert_true(yaml_parser_load(&parser, &document));

    char names[MAX_TEXT], *rest = names;
    snprintf(names, sizeof names, "%s", path);
    yaml_node_t *node = yaml_document_get_root_node(&document);
    while (node && rest) {
        const char *name = strsep(&rest, ".");
        node = (node->type == YAML_SEQUENCE_NODE ? entry_of : value_of)(&document, node, name);
    }
    if (node && node->type == YAML_SCALAR_NODE)
        snprintf(found, MAX_TEXT, "%s", (const char *)node->data.scalar.value);
    else
        fail_msg("there is no %s in %s", path, json);
    yaml_document_delete(&document);
    yaml_parser_delete(&parser);
}

void assert_json(const char *json, const char *path, const char *expected)
{
    char found[MAX_TEXT] = "";
    find_scalar(json, path, found);
    if (strcmp(found, expected) != 0) fail_msg("%s is %s, not %s", path, found, expected);
}

double json_number(const char *json, const char *path)
{
    char found[MAX_TEXT] = "", *end;
    find_scalar(json, path, found);
    double number = strtod(found, &end);
    if (end == found || *end) fail_msg("%s is %s, not a number", path, found);
    return number;
}

int create_folder(void **state)
{
    const char *parent = getenv("TMPDIR");
    char *folder;
    if (asprintf(&folder, "%s/ebbkv-test-XXXXXX", parent ? parent : "/tmp") < 0) return -1;
    *state = folder;
    return mkdtemp(folder) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

int remove_folder(void **state)
{
    int result = nftw(*state, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

void require_library(const char *version, int argc, char **argv)
{
    bool is_grown = strstr(version, "+grown") != NULL;
    if (is_grown == (argc > 1 && strcmp(argv[1], "grown") == 0)) return;
    fprintf(stderr, "The wrong library is loaded: version %s\n", version);
    exit(1);
}
