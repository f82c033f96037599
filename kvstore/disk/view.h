/* A checkpoint view: a tier's rows as of one instant, while training and collection go on.
 *
 *     open      the view is a copy of the tier's snapshot, and retains its row files
 *     capture   the rows that were dirty in memory are written as CHANGE_CAPTURE, and so join both
 *               the tier and the view. A row's capture must come before any other change to it
 *     finish    the view takes the tier's index, and adds the keys of its rows that the tier has
 *               replaced, moved or deleted since. It then rewrites what is erased or damaged
 *
 * A tier has one view at most. Open and close it with no other call on the tier under way, but for
 * a close that follows view_finish. Those two may run beside any call. */
#pragma once

#include "kvstore/disk/rocksdb/data_file.h"
#include "kvstore/disk/tier.h"

typedef struct checkpoint_view checkpoint_view;

/* The memory that saving rows of that count and size may take, beyond what the tier holds now. */
size_t view_memory_to_save(disk_tier *tier, uint64_t rows, uint64_t bytes);

/* The memory that writing that many bytes of files into an empty tier may take. */
size_t view_memory_to_load(const disk_tier *tier, uint64_t file_bytes);

/* A caller that will wait for the checkpoint anyway should say so: the tier's own files are then
 * purged first, and the view shares the new ones. */
status view_open(disk_tier *tier, bool will_wait, checkpoint_view **opened);

/* Whether the copy of a clean row may be damaged, so that all rows should be captured. */
bool view_has_damage(const checkpoint_view *view);

/* Whether capturing that much more would neither wait nor crowd out writes that cannot. */
bool view_has_room(const checkpoint_view *view, size_t record_bytes);

/* What a checkpoint holds. It lasts until the next call on the view. */
typedef struct view_contents {
    data_file *const *files; /* of rows, of the index, and the directory */
    size_t file_count;
    const uint64_t *rows; /* by table. Some may have expired */
} view_contents;

/* Call it once all rows have been captured, and again after marking one of its files as damaged. */
status view_finish(checkpoint_view *view, view_contents *contents);

/* `view` may be NULL. After a checkpoint that was `saved`, it purges the tier's own files. */
void view_close(checkpoint_view *view, bool saved);
