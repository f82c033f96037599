#include "tbe/checkpoint/exit_commit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct last_checkpoint {
    pid_t process;
    file_path path;
    checkpoint_id id;
    manifest stored;
    path_rule rule;
} last_checkpoint;

/* It writes to stderr, since the log's callback may be gone. */
static void settle(int exit_status, void *context)
{
    last_checkpoint *last = context;
    const char *path = last->path.chars;
    if (last->process != getpid()) return;
    if (exit_status != 0)
        (void)checkpoint_remove(path, last->id);
    else if (checkpoint_commit(path, last->id, &last->stored) != STATUS_OK)
        (void)fprintf(stderr, "ebbkv: error: the store at %s could not be saved at exit: %s\n",
                      path, status_message());
    else if (checkpoint_prune(path, &last->rule) != STATUS_OK)
        (void)fprintf(stderr, "ebbkv: warning: an old checkpoint stays for now: %s\n",
                      status_message());
    manifest_free(&last->stored);
    free(last);
}

status checkpoint_commit_at_exit(const char *path, checkpoint_id id, manifest *stored,
                                 const path_rule *rule)
{
    last_checkpoint *last;
    TRY(ALLOC(last, 1));
    *last = (last_checkpoint){.process = getpid(), .id = id, .stored = *stored, .rule = *rule};
    status result = path_format(&last->path, "%s", path);
    if (result == STATUS_OK && on_exit(settle, last) != 0)
        result = FAIL(STATUS_NO_MEMORY, "cannot register an exit handler");
    if (result == STATUS_OK)
        *stored = (manifest){0};
    else
        free(last);
    return result;
}
