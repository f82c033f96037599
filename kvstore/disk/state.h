/* All that changes in a trainer's files, behind the tier's one mutex: a snapshot, and the locator
 * of the rows that its index lacks. Other modules write files with no lock, and submit edits here.
 * Every call is thread-safe, and none holds the mutex across I/O.
 *
 *     key --> locator --> frozen locator --> index files --> address, which may be dead
 *
 * The first entry that a key meets is its only live one, if it has any. Deleting a row only kills
 * its address. There is one exception. A checkpoint captures so many rows that a read of the index
 * for each would hold training up. So a captured row's entry may hide an older copy, which stays
 * live until the flush of that locator meets it. */
#pragma once

#include "kvstore/disk/locator.h"
#include "kvstore/disk/snapshot.h"

typedef struct disk_state disk_state;

/* Takes the snapshot over, whatever the result. Its index must have all its live rows. */
status state_create(snapshot *rows, disk_state **created);
void state_destroy(disk_state *self);

/* Makes long jobs give up: from then on state_check_open fails. */
void state_interrupt(disk_state *self);
status state_check_open(const disk_state *self);

/* Whether the writer is in the middle of a buffer that is mostly deletions. */
void state_set_deleting(disk_state *self, bool is_deleting);
bool state_is_deleting(const disk_state *self);

/* The current version, retained. */
version *state_version(disk_state *self);

/* As snapshot_copy, with the rules and the index. Unless `with_located`, the rows that only a
 * locator knows of are dead in the copy. Free it even after a failure. */
status state_snapshot(disk_state *self, bool with_located, snapshot **copy);

/* ---- Finding rows. Each call takes one piece ---- */

/* A bit for each hash that may have a row. It reads no file. */
uint64_t state_select(disk_state *self, uint32_t table, const uint64_t *hashes, size_t count);

/* Gives each key's live address, or NO_ADDRESS, and a retained version that has those rows. */
status state_find(disk_state *self, uint32_t table, const uint64_t *hashes, size_t count,
                  uint64_t *addresses, version **found_in);

/* Sets the addresses that are dead to NO_ADDRESS. Given `hashes`, also those that are hidden. */
void state_keep_live(disk_state *self, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                     size_t count);

/* As version_list, with the locators' hashes too. */
status state_list(disk_state *self, uint32_t table, hash_range *range, size_t limit, buffer *items,
                  size_t *count);

/* ---- Changing files ---- */

/* Gives the first of that many new addresses. */
uint64_t state_reserve(disk_state *self, uint64_t count);

/* A `captured` file goes into the open view too. End its filling in the same way. */
status state_edit(disk_state *self, const version_edit *edit, bool captured);
void state_end_filling(disk_state *self, const row_file *file, bool captured);

/* Adds a round's rules, by table, for the addresses that have been reserved so far. */
status state_add_rules(disk_state *self, const expiry_rule *rules);

/* ---- Changing rows. Each call takes one piece ---- */

/* Applies changes that are all captured, or none is. Those with a record were written from
 * `address` on. *applied says how far it got. */
status state_apply(disk_state *self, uint32_t table, const row_change *changes, size_t count,
                   uint64_t address, size_t *applied);

/* Moves those of the rows that are still live to their copies, which lie from `address` on. */
status state_move(disk_state *self, uint32_t table, const uint64_t *hashes, const uint64_t *from,
                  size_t count, uint64_t address);

/* Kills copies: of rows that are now dirty in memory; that a rule expires; or that were hidden. */
void state_release(disk_state *self, uint32_t table, const uint64_t *hashes,
                   const uint64_t *addresses, size_t count);
void state_expire(disk_state *self, uint32_t table, uint64_t address);
void state_supersede(disk_state *self, const uint64_t *addresses, size_t count);

/* Takes over a copy from state_snapshot, in which fewer rows are resident. Nothing may have changed
 * since the copy was made. */
void state_replace_marks(disk_state *self, snapshot *copy);

/* Kills a file's rows that are only on disk, for `disk.limit`. */
void state_forget(disk_state *self, const row_file *file);

/* ---- Flushing the locator ---- */

/* Waits for any other flush, and freezes the locator. If an earlier flush has failed, it gives that
 * one's locator again, and sets *is_retry. Call state_end_flush unless this fails. */
status state_begin_flush(disk_state *self, const locator **frozen, bool *is_retry);

/* Unless `so_far` is a failure, `written` takes the frozen locator's place. It may be NULL. */
status state_end_flush(disk_state *self, status so_far, index_file *written);

/* ---- The checkpoint view: a second snapshot, which captured rows go to as well ----
 *
 *     none --> expected --> open --> none
 *
 * It is expected from the checkpoint's instant, whose rules it keeps, until the writes before that
 * have been applied. Meanwhile no row expires or is forgotten, and none may be released. */

void state_expect_view(disk_state *self);
status state_open_view(disk_state *self);

/* Ends the view in any phase, and gives its snapshot, or NULL if it was not open. */
snapshot *state_take_view(disk_state *self);

/* ---- Measuring ---- */

typedef struct state_usage {
    live_count rows, bytes;
    uint64_t files, file_bytes, index_file_bytes;
    uint64_t index_memory_bytes, marks_bytes;
    uint64_t locator_bytes;       /* of both */
    uint64_t least_locator_bytes; /* what an empty leaf for each table takes, or more */
    uint64_t forgotten_rows;
    bool must_flush; /* the last flush has failed, or the locator is running out of addresses */
    bool hides_copies, has_view;
} state_usage;

state_usage state_measure(disk_state *self);
disk_rows state_count(disk_state *self, uint32_t table);

typedef struct surveyed_file {
    row_file *file; /* retained */
    uint64_t live_bytes, resident_bytes;
} surveyed_file;

typedef struct file_survey {
    surveyed_file *files; /* oldest first */
    size_t count;
} file_survey;

/* Lists the row files that have been filled: none while a view is expected, so that no job starts
 * then. Free the list even after a failure. */
status state_survey(disk_state *self, file_survey *survey);
void survey_free(file_survey *survey);

/* Copies a file's bitmap of live rows. Free *live. */
status state_copy_live(disk_state *self, const row_file *file, uint64_t **live);
