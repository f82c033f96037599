/* A snapshot: a version, and which of its rows are live. A reader's shard is one, and so are a
 * checkpoint and the core of a trainer's state. It is a plain value, with no lock.
 *
 * A row in a file goes one way. It is born only while its file is being filled:
 *
 *     unborn --> resident --> only on disk --> dead
 *                (memory has it too)
 */
#pragma once

#include "kvstore/disk/version.h"

/* A bit for each row of a file. */
typedef struct row_marks {
    uint64_t *live;
    uint64_t *resident; /* NULL if the file has no such rows */
    uint64_t live_bytes, resident_bytes;
    bool filling;
} row_marks;

typedef struct live_count {
    uint64_t live, resident;
} live_count;

typedef struct snapshot {
    version *version;
    row_marks *marks;   /* by file */
    live_count *tables; /* rows, by table */
    live_count rows, bytes;
    uint64_t marks_bytes; /* of memory */
    uint64_t next_address;
} snapshot;

/* Takes the version over, whatever the result, and copies the bitmaps of `marks`, which go by file.
 */
status snapshot_create(version *files, const row_marks *marks, uint64_t next_address,
                       snapshot **created);

/* The copy has other `rules`, and an empty index. */
status snapshot_copy(const snapshot *self, rule_set *rules, snapshot **copy);
void snapshot_free(snapshot *self);

/* What the next version has, beside what it keeps of the last. Zero it to start. */
typedef struct version_edit {
    row_file *added_file; /* to be filled */
    bool has_resident;    /* some of added_file's rows will be */
    bool drops_empty_files;

    /* The index files that go are consecutive, and are known by their data files. Those that come
     * take their place, or else follow all others. If the former are gone, nothing changes. */
    index_file *const *old_index, *const *new_index;
    uint32_t old_count, new_count;

    rule_set *rules; /* or NULL, to keep them */
} version_edit;

status snapshot_edit(snapshot *self, const version_edit *edit);

/* ---- Rows ---- */

bool snapshot_is_live(const snapshot *self, uint64_t address);
bool snapshot_is_resident(const snapshot *self, uint64_t address);

/* Sets the addresses that are not live to NO_ADDRESS. */
void snapshot_keep_live(const snapshot *self, uint64_t *addresses, size_t count);

void snapshot_bear(snapshot *self, uint64_t address, bool resident);
void snapshot_end_filling(snapshot *self, const row_file *file);

/* Both do nothing to a row that is past that point. snapshot_kill says whether it was live. */
void snapshot_leave(snapshot *self, uint64_t address);
bool snapshot_kill(snapshot *self, uint64_t address);

/* ---- Streaming ---- */

/* The live rows of another snapshot's file, or NULL if `self` lacks that file. Files never change,
 * so a row is the same in two snapshots if it is live in both, and neither's rules expire it. */
const uint64_t *snapshot_live_in(const snapshot *self, const row_file *file);

/* Visits the rows that exist, oldest file first, so that rows which are written anew keep their
 * order of age. Rows that the visitor does not take into memory are no longer resident. It passes
 * over the rows that are the same in `base`, which may be NULL. */
status snapshot_stream(snapshot *self, const row_stream *stream, const snapshot *base);
