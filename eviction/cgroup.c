#include "eviction/cgroup.h"

#include <stdio.h>
#include <string.h>

/* Longer lines of mountinfo exist, for overlays, but none of them is a cgroup's. */
enum { LINE_BYTES = 2 * PATH_MAX };

static FILE *open_under(const char *root, const char *path)
{
    char full[PATH_MAX];
    return snprintf(full, sizeof full, "%s%s", root, path) < PATH_MAX ? fopen(full, "re") : NULL;
}

static bool next_line(FILE *file, char *line)
{
    if (!fgets(line, LINE_BYTES, file)) return false;
    line[strcspn(line, "\n")] = '\0';
    return true;
}

static bool list_has(char *commas, const char *word)
{
    for (const char *item; (item = strsep(&commas, ","));)
        if (strcmp(item, word) == 0) return true;
    return false;
}

/* Lines are ID:CONTROLLERS:PATH. A controller that no v1 hierarchy has belongs to v2, "0::PATH". */
static bool find_membership(const char *root, const char *controller, char *path, bool *is_v1)
{
    FILE *file = open_under(root, "/proc/self/cgroup");
    if (!file) return false;
    bool found = false;
    *is_v1 = false;
    for (char line[LINE_BYTES]; !*is_v1 && next_line(file, line);) {
        char *rest = line;
        const char *id = strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (!rest) continue;
        *is_v1 = list_has(controllers, controller);
        if (*is_v1 || strcmp(id, "0") == 0) found = snprintf(path, PATH_MAX, "%s", rest) < PATH_MAX;
    }
    (void)fclose(file);
    return found;
}

/* mountinfo writes a space as \040. */
static char *unescape(char *path)
{
    char *to = path;
    for (const char *at = path; *at; at++) {
        bool is_escape = *at == '\\' && strspn(at + 1, "01234567") >= 3;
        *to++ = (char)(is_escape ? (at[1] - '0') << 6 | (at[2] - '0') << 3 | (at[3] - '0') : *at);
        if (is_escape) at += 3;
    }
    *to = '\0';
    return path;
}

typedef struct mount {
    const char *top; /* the cgroup that is mounted */
    const char *point;
} mount;

/* ID PARENT DEVICE TOP POINT OPTIONS [TAGS...] - TYPE SOURCE SUPER_OPTIONS */
static bool parse_mount(char *line, const char *controller, bool is_v1, mount *parsed)
{
    char *after = strstr(line, " - "), *fields[5];
    if (!after) return false;
    *after = '\0';
    after += strlen(" - ");
    for (int i = 0; i < 5; i++) fields[i] = strsep(&line, " ");
    const char *type = strsep(&after, " ");
    (void)strsep(&after, " ");
    if (!fields[4] || strcmp(type, is_v1 ? "cgroup" : "cgroup2") != 0) return false;
    *parsed = (mount){unescape(fields[3]), unescape(fields[4])};
    return !is_v1 || list_has(after, controller);
}

/* What `path` adds to `top`, or NULL if it is not under it. */
static const char *path_below(const char *path, const char *top)
{
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    const char *rest = path + length;
    if (strncmp(path, top, length) != 0 || (*rest && *rest != '/')) return NULL;
    if (strcmp(rest, "/..") == 0 || strncmp(rest, "/../", 4) == 0) return NULL;
    return strcmp(rest, "/") == 0 ? "" : rest;
}

/* Takes the mount that shows the most ancestors. If none shows the process's own cgroup, as when a
 * container's runtime and its namespace disagree, a mount's top is the best that can be seen. */
bool cgroup_find(const char *root, const char *controller, cgroup *found)
{
    char path[PATH_MAX];
    if (!find_membership(root, controller, path, &found->is_v1)) return false;
    FILE *file = open_under(root, "/proc/self/mountinfo");
    if (!file) return false;
    size_t best_view = 0;
    found->mount_length = 0;
    for (char line[LINE_BYTES]; next_line(file, line);) {
        mount candidate;
        if (!parse_mount(line, controller, found->is_v1, &candidate)) continue;
        const char *below = path_below(path, candidate.top);
        size_t view = below ? 2 + strlen(below) : 1;
        size_t mount_length = strlen(root) + strlen(candidate.point);
        char folder[PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s%s%s", root, candidate.point, below ? below : "") >=
            PATH_MAX)
            continue;
        bool covers_best =
            mount_length == found->mount_length && memcmp(folder, found->folder, mount_length) == 0;
        if (view <= best_view && !covers_best) continue;
        best_view = view;
        memcpy(found->folder, folder, strlen(folder) + 1);
        found->mount_length = mount_length;
    }
    (void)fclose(file);
    return best_view > 0;
}

bool cgroup_move_to_parent(cgroup *group)
{
    char *slash = strrchr(group->folder + group->mount_length, '/');
    if (slash) *slash = '\0';
    return slash != NULL;
}
