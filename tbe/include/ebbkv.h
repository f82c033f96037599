/* ebbkv: an embedded store for the embedding tables of recommender trainers.
 *
 * Any 64-bit id gets its own row. Hot rows live in memory and cold rows on disk. A trainer
 * builds a config, opens a store, and repeats:
 *
 *     ebb_forward    ids -> pooled rows, and a batch
 *     ebb_backward   the batch's gradients -> one optimizer update
 *     ebb_step       ends the step; checks memory and evicts, together with the other ranks
 *
 * Errors. A call returns EBB_OK or a status, and ebb_last_error() names the cause. A refused call
 * changes nothing. The library never exits or aborts, unless an allocation fails inside RocksDB.
 *
 * Structs. Each starts with `size`. Set it to the struct's sizeof and leave unused fields zero:
 *
 *     ebb_input input = {.size = sizeof input, .ids = ids, ...};
 *
 * Any other size is refused, so rebuild a program for each minor release of the library.
 *
 * Memory. Arrays belong to the caller and are not used after the call returns. With
 * `device: cuda:N`, those of ebb_input, ebb_output and ebb_gradient are device pointers.
 *
 * Threads. Any thread may make any call. Calls on one store take turns, except that ebb_lookup
 * calls that are not collective run side by side. ebb_close must be the last call. A callback must
 * not call its store. In a forked child every call fails, and ebb_close does nothing.
 *
 * Ranks. All ranks must make a collective call, in the same order, and it succeeds or fails on all.
 * "Routed" calls are collective under `routing: auto`, and local under `routing: caller`. After
 * EBB_COMM_ERROR, EBB_TIMEOUT or EBB_INTERRUPTED only local calls work, and ebb_close with no
 * checkpoint.
 */
#ifndef EBBKV_H
#define EBBKV_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EBB_VERSION "0.3.0"

/* ---- Errors and logs ---- */

typedef enum ebb_status {
    EBB_OK = 0,
    EBB_INVALID_ARGUMENT = 1,
    EBB_BAD_CONFIG = 2,
    EBB_NOT_FINITE = 3,     /* a gradient holds NaN or infinity; the batch stays open */
    EBB_NO_MEMORY = 4,      /* an allocation failed, or no room could be made */
    EBB_IO_ERROR = 5,       /* the call can be repeated once the cause is gone */
    EBB_CORRUPT = 6,        /* a checkpoint's file is damaged or missing */
    EBB_INCOMPATIBLE = 7,   /* a checkpoint does not fit this config or this release */
    EBB_NOT_FOUND = 8,      /* no such checkpoint */
    EBB_LOCKED = 9,         /* another writer has the path */
    EBB_BAD_STATE = 10,     /* not on a readonly store, in a forked child, or in a callback */
    EBB_RANK_MISMATCH = 11, /* the ranks made different calls, or their configs differ */
    EBB_COMM_ERROR = 12,
    EBB_TIMEOUT = 13,
    EBB_INTERRUPTED = 14,
    EBB_DEVICE_ERROR = 15
} ebb_status;

/* The version of the library that is loaded. */
const char *ebb_version(void);

/* The message of this thread's last failed call. Valid until the thread's next call. */
const char *ebb_last_error(void);

typedef enum ebb_log_level { EBB_LOG_INFO = 0, EBB_LOG_WARNING = 1 } ebb_log_level;
typedef void (*ebb_log_fn)(void *context, int level, const char *message);

/* Replaces the process's log callback, which only ever runs on a thread that is inside a call.
 * NULL restores the default: warnings go to stderr, and info too if EBBKV_LOG=info is set. */
void ebb_set_log(ebb_log_fn log, void *context);

/* Frees text that the library returned through a `char **`. */
void ebb_free(void *text);

/* ---- Config ---- */

/* Settings, built up in layers: a later layer overrides single keys, and tables merge by name.
 * Each call checks what it adds. ebb_open checks the whole. Not thread-safe. */
typedef struct ebb_config ebb_config;

ebb_status ebb_config_create(ebb_config **config);
void ebb_config_destroy(ebb_config *config);

/* Adds a layer from a YAML or JSON file, or from such text. */
ebb_status ebb_config_load(ebb_config *config, const char *file);
ebb_status ebb_config_parse(ebb_config *config, const char *yaml);

/* Adds a layer of one dotted key and its YAML value, such as "eviction.triggers.ID_COUNT" and
 * "{above: 10M}". A table's keys are "tables.NAME.KEY". */
ebb_status ebb_config_set(ebb_config *config, const char *key, const char *value);

ebb_status ebb_config_add_table(ebb_config *config, const char *name, uint32_t dim);

/* Checks the whole, and gives every setting in force as JSON that ebb_config_parse accepts. */
ebb_status ebb_config_describe(const ebb_config *config, char **json);

/* ---- Communicators ---- */

/* Operations start in the same order on all ranks within a channel, but not across channels. */
enum { EBB_CHANNEL_CALLS = 0, EBB_CHANNEL_CHECK = 1 };

/* What a communicator's callbacks return. Zero is a failure, so that a foreign-language callback
 * that dies is not taken for a success. */
enum { EBB_COMM_FAILED = 0, EBB_COMM_DONE = 1, EBB_COMM_PENDING = 2 };

/* How ranks reach each other. No callback may block. A start callback returns EBB_COMM_DONE, or
 * EBB_COMM_PENDING, after which `poll` is called until it says otherwise. A store has at most one
 * operation under way on each channel. Buffers are host memory, and stay valid until the operation
 * is done: for ever, if the store gives up on it. A communicator serves one store at a time. */
typedef struct ebb_comm {
    size_t size;
    void *context;
    int rank;
    int world_size;
    /* Sums `values` over the ranks, in place. */
    int (*all_reduce)(void *context, int channel, int64_t *values, size_t count);
    /* Sends send_bytes[r] bytes to each rank r, itself included, and receives receive_bytes[r].
     * The parts lie end to end in rank order, and their sizes are multiples of 4. */
    int (*all_to_all)(void *context, int channel, const void *send, const uint64_t *send_bytes,
                      void *receive, const uint64_t *receive_bytes);
    int (*poll)(void *context, int channel);
    /* Optional. The store has given up on the other ranks, and makes no further calls. */
    void (*abort)(void *context);
    /* Optional. Why the last callback failed. */
    const char *(*error)(void *context);
    /* Optional. As all_to_all on EBB_CHANNEL_CALLS, but between device buffers, in order with the
     * cudaStream_t `stream`. Without it, a GPU's rows travel through host memory. */
    int (*all_to_all_device)(void *context, const void *send, const uint64_t *send_bytes,
                             void *receive, const uint64_t *receive_bytes, void *stream);
} ebb_comm;

#ifdef MPI_VERSION /* include <mpi.h> first, and link libebbkv_mpi */
/* Collective. Fills *comm, over duplicates of `mpi`. Destroy it after ebb_close and before
 * MPI_Finalize. MPI is called on the thread that calls the store: any but the one that initialized
 * MPI needs MPI_THREAD_SERIALIZED, or MPI_THREAD_MULTIPLE if others use MPI meanwhile. After a
 * timeout, end the job with MPI_Abort, because MPI_Finalize waits for every rank. */
ebb_status ebb_mpi_comm_create(MPI_Comm mpi, ebb_comm **comm);
void ebb_mpi_comm_destroy(ebb_comm *comm);

/* Why this thread's last ebb_mpi_comm_create failed. ebb_last_error does not cover that call. */
const char *ebb_mpi_last_error(void);
#endif

enum { EBB_NCCL_ID_BYTES = 256 };

typedef struct ebb_nccl_options {
    size_t size;
    int device;   /* this rank's GPU. No two ranks may share one */
    void *stream; /* the trainer's cudaStream_t, which must outlive the communicator. NCCL's
                     kernels take turns with it, and so with the trainer's own collectives */
    /* If there is a host communicator, it carries the check and all else but device buffers. The
     * struct is copied; its context must outlive this one. */
    const ebb_comm *host;
    /* Otherwise these three are needed, and NCCL carries everything. */
    int rank;
    int world_size;
    const void *id;         /* from one rank's ebb_nccl_id */
    double timeout_seconds; /* for the ranks to meet and to part. 0: ten minutes */
} ebb_nccl_options;

/* Writes EBB_NCCL_ID_BYTES, for the caller to pass to all ranks. All ebb_nccl_ calls need
 * libebbkv_cuda and libnccl.so.2 at run time. */
ebb_status ebb_nccl_id(void *id);

/* Collective. Destroy it after ebb_close. */
ebb_status ebb_nccl_comm_create(const ebb_nccl_options *options, ebb_comm **comm);
void ebb_nccl_comm_destroy(ebb_comm *comm);

/* ---- Opening and closing ---- */

typedef struct ebb_store ebb_store;

typedef struct ebb_open_options {
    size_t size;
    const char *path;     /* overrides the config's `path` */
    const ebb_comm *comm; /* NULL: one rank. The struct is copied; its context must outlive close */
    const uint64_t *step; /* the checkpoint to open. NULL: the newest, if there is one */
    bool readonly;        /* serve a checkpoint; a trainer may go on writing to the same path */
    bool no_create;       /* refuse a path that has no checkpoint, with EBB_NOT_FOUND */
    /* Asked about every 50 ms in a wait on another rank. Nonzero gives EBB_INTERRUPTED. */
    int (*interrupted)(void *context);
    void *interrupted_context;
} ebb_open_options;

/* Collective. `options` may be NULL. The config is copied. All ranks must see one path. A
 * readonly store takes each table's settings from the checkpoint, unless the config's entry for the
 * table names them. If the config gives no table a dim, it has all the checkpoint's tables. */
ebb_status ebb_open(const ebb_config *config, const ebb_open_options *options, ebb_store **store);

/* Frees the store and its open batches. With `checkpoint` it is collective, and first takes a
 * checkpoint if there is a path and anything has changed; if that fails, as it does after a
 * communication failure, the store stays open. Without it, it is local, takes none, and cannot
 * fail. It waits for a background checkpoint, but a local close of one of several ranks gives that
 * up. */
ebb_status ebb_close(ebb_store *store, bool checkpoint);

/* As ebb_close with `checkpoint`, for an exit handler that is not told how the process ends. The
 * checkpoint counts only once rank 0's process exits with status 0. Until then the path is locked.
 */
ebb_status ebb_close_at_exit(ebb_store *store);

/* ---- Tables and features ---- */

typedef enum ebb_dtype {
    EBB_FP32 = 0,
    EBB_FP16 = 1,
    EBB_BF16 = 2,
    EBB_INT8 = 3,
    EBB_INT4 = 4
} ebb_dtype;
typedef enum ebb_pooling { EBB_POOL_SUM = 0, EBB_POOL_MEAN = 1, EBB_POOL_NONE = 2 } ebb_pooling;

typedef struct ebb_table_info {
    size_t size;
    const char *name; /* valid until close, as are all names */
    uint32_t dim;
    uint32_t state_dim; /* floats of optimizer state in a row: see ebb_rows */
    ebb_dtype dtype;
    double lr;
    uint64_t steps; /* for Adam's bias correction: see ebb_set_steps */
} ebb_table_info;

typedef struct ebb_feature_info {
    size_t size;
    const char *name;
    const char *table;
    uint32_t dim;
    ebb_pooling pooling;
    bool names_pooling; /* false if the config leaves it to the default */
} ebb_feature_info;

/* In config order. */
size_t ebb_table_count(const ebb_store *store);
size_t ebb_feature_count(const ebb_store *store);
ebb_status ebb_table_at(ebb_store *store, size_t index, ebb_table_info *info);
ebb_status ebb_feature_at(ebb_store *store, size_t index, ebb_feature_info *info);

/* As ebb_config_describe, for the store's settings: those of open, with any later policy. */
ebb_status ebb_describe(ebb_store *store, char **json);

/* ---- Training and serving ---- */

/* F features of B samples. Bag b of feature f is ids[offsets[f*B + b] .. offsets[f*B + b + 1]). */
typedef struct ebb_input {
    size_t size;
    const uint64_t *ids;
    size_t num_ids;
    const int64_t *offsets;      /* from 0 to num_ids, never decreasing */
    size_t num_offsets;          /* F*B + 1. B may be 0, and may differ between ranks */
    const float *weights;        /* optional, one per id: multiplies its row */
    const float *scores;         /* optional, one per id: adds to its row's score */
    const char *const *features; /* NULL: all, in config order */
    size_t num_features;
    void *stream; /* with a CUDA device, the cudaStream_t to work on */
    /* For ebb_forward: rows that exist are read and trained, but none is created, counted,
     * scored or made recent. An unknown id reads as zeros. The same on all ranks. */
    bool no_touch;
    /* These very arrays went to ebb_prefetch, and have not changed since. On a GPU, ebb_forward
     * and ebb_lookup then need not wait to compare the ids. */
    bool prefetched;
} ebb_input;

typedef struct ebb_output {
    size_t size;
    float *pooled;      /* B rows, each the pooled features side by side */
    size_t pooled_len;  /* floats in `pooled`: B times the sum of those features' dims */
    float *const *rows; /* F arrays. A feature with `pooling: none` gets one row per id in its own;
                           the others are ignored. May be NULL if there is no such feature */
} ebb_output;

/* Names an open batch. Never 0, never reused, and the same on all ranks for a routed call. */
typedef uint64_t ebb_batch;

/* Routed. Creates missing rows, counts every occurrence, and fills `output`. The batch's rows are
 * not evicted until ebb_backward or ebb_release. Several batches may be open. */
ebb_status ebb_forward(ebb_store *store, const ebb_input *input, const ebb_output *output,
                       ebb_batch *batch);

/* Routed. As ebb_forward, but creates and counts nothing. An unknown id reads as zeros. */
ebb_status ebb_lookup(ebb_store *store, const ebb_input *input, const ebb_output *output);

/* Local. Starts the disk reads of a future batch, which any number of calls may describe, and never
 * changes a result. Ids that other ranks own reach them with the next ebb_forward, so call
 * ebb_prefetch before the previous batch's ebb_forward. */
ebb_status ebb_prefetch(ebb_store *store, const ebb_input *input);

/* The gradient of a batch's ebb_output, laid out like it. */
typedef struct ebb_gradient {
    size_t size;
    ebb_batch batch;
    const float *pooled;
    size_t pooled_len;
    const float *const *rows;
    float *weight_grads; /* optional result, one per id, for a batch that had weights */
    void *stream;
} ebb_gradient;

/* Routed; all ranks name the same batches. Multiplies the gradients by `grad_scale`, sums each
 * row's in input order, updates the row once, and closes the batches. Skips erased rows. */
ebb_status ebb_backward(ebb_store *store, const ebb_gradient *gradients, size_t count,
                        float grad_scale);

/* Collective; all ranks name the same batches. Gives the L2 norm, over all ranks' rows,
 * of the summed gradients that ebb_backward would apply at a scale of 1. The batches stay open. */
ebb_status ebb_grad_norm(ebb_store *store, const ebb_gradient *gradients, size_t count,
                         double *norm);

/* Local. Fills gradient->weight_grads alone, from the rows as ebb_forward saw them. The batch stays
 * open, and values that are not finite pass through. */
ebb_status ebb_weight_grads(ebb_store *store, const ebb_gradient *gradient);

/* Local. Closes a batch without an update. */
ebb_status ebb_release(ebb_store *store, ebb_batch batch);

/* Local. Sets the learning rate of one table, or of all if `table` is NULL. */
ebb_status ebb_set_lr(ebb_store *store, double lr, const char *table);

/* Local. Sets the count of steps that Adam's bias correction goes by, for one table or, if `table`
 * is NULL, for all. Each ebb_step adds 1 to it, and checkpoints keep rank 0's. Call it on all ranks
 * after writing rows whose state comes from another store. */
ebb_status ebb_set_steps(ebb_store *store, uint64_t steps, const char *table);

/* Collective. Sums `values` over the ranks, in place, with the store's checks and timeout: to
 * learn, say, whether any rank has data left. `count` is the same on all. */
ebb_status ebb_all_reduce(ebb_store *store, int64_t *values, size_t count);

/* ---- Eviction ---- */

/* Ends a step. Every rank calls it after each batch; it waits for the others only when it needs a
 * check's result. `now` is in seconds, or NULL for the wall clock, which counts no time between
 * jobs. `round_started` may be NULL.
 * A jump in `now` of more than the shortest `ttl` or `half_life` waits for the next step, or
 * ebb_evict, to confirm it. If a round cannot write to disk on one rank, all ranks get that error
 * from the step that ends the next check. That step counts even so. */
ebb_status ebb_step(ebb_store *store, const double *now, bool *round_started);

/* Collective. Runs a whole round: what `expire` names, and down to every trigger's target. */
ebb_status ebb_evict(ebb_store *store);

/* Collective. Lays `eviction`, the tables' `eviction`, `memory.limit` and `disk.limit` over the
 * store's settings, as a further layer, after finishing a running round. Only the two limits may
 * differ between ranks. A policy that would change any other setting is refused. A file that is
 * given again replaces its own earlier layer. */
ebb_status ebb_set_policy(ebb_store *store, const ebb_config *policy);

/* ---- Rows by id. All local, on host memory ---- */

/* Parallel arrays with an entry for each id. Any may be NULL, but `values` in ebb_write. */
typedef struct ebb_rows {
    size_t size;
    float *values; /* dim floats each */
    /* state_dim floats each. adagrad: h[dim]. rowwise_adagrad: h. adam: m[dim], v[dim].
     * partial_rowwise_adam: m[dim], v. ftrl: n[dim], z[dim]. */
    float *state;
    float *counts; /* as of the last use, like scores. -0: the row was written without one */
    float *scores;
    uint64_t *last_steps; /* the step that was under way at the last use */
    double *last_times;   /* the store's clock then, to the second */
    uint8_t *admitted;    /* 0: a row that has no vector yet */
    uint8_t *found;       /* a result only. A row that is not found is all zeros */
} ebb_rows;

/* Reads from any tier, and changes nothing. */
ebb_status ebb_read(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                    const ebb_rows *rows);

/* Creates or overwrites rows. What is not given stays as it was, but the last use becomes now. What
 * ebb_items gives is kept, even from another store. Of repeated ids the last wins. Under `routing:
 * auto`, refuses ids that another rank owns. */
ebb_status ebb_write(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                     const ebb_rows *rows);

/* Forgets rows in every tier. Their bytes are in no checkpoint or copy that starts later: the next
 * one rewrites the files that hold any version of them. Unknown ids are no error. As ebb_write, it
 * refuses ids that another rank owns. After an I/O error, some of a large call's rows may be gone.
 */
ebb_status ebb_erase(ebb_store *store, const char *table, const uint64_t *ids, size_t count);

typedef struct ebb_erase_options {
    size_t size;
    bool no_purge; /* the rows' bytes may stay in the files until those are collected */
} ebb_erase_options;

/* As ebb_erase. `found`, which may be NULL, gets how many distinct ids had a row. */
ebb_status ebb_erase_with(ebb_store *store, const char *table, const uint64_t *ids, size_t count,
                          const ebb_erase_options *options, uint64_t *found);

/* Zero it to start. It holds no resources. */
typedef struct ebb_cursor {
    uint64_t position;
    bool done;
} ebb_cursor;

/* Gives the next rows of this rank, from every tier: at most `capacity`, and none only at the end.
 * Other calls may come between: a row that exists throughout is given exactly once. */
ebb_status ebb_items(ebb_store *store, const char *table, ebb_cursor *cursor, size_t capacity,
                     uint64_t *ids, const ebb_rows *rows, size_t *count);

/* The rank that owns each id under `routing: auto`. */
ebb_status ebb_owner(const ebb_store *store, const uint64_t *ids, size_t count, int32_t *ranks);

/* ---- Checkpoints ---- */

/* Collective and atomic. Writes what has changed under the store's path or, with `dir`, a
 * self-contained copy that opens as a path. `dir` and `step` may be NULL. */
ebb_status ebb_checkpoint(ebb_store *store, const char *dir, uint64_t *step);

/* An entry of a map. */
typedef struct ebb_pair {
    const char *name, *value;
} ebb_pair;

typedef struct ebb_checkpoint_options {
    size_t size;
    const char *dir;
    /* `dir`, which must have no checkpoint yet, shares the row files by hard links where it can. */
    bool link;
    /* Returns at once. The rows as of this call are saved during later steps. */
    bool no_wait;
    /* Earlier checkpoints of this step stay under the path, as they always do in a `dir`. */
    bool no_replace;
    /* Paths by name, such as that of the dense weights. All ranks give the same names, and rank 0
     * copies its files before the call returns. They then go wherever the checkpoint goes. With
     * none, a checkpoint under the path keeps those of the last one, if no step has passed since.
     */
    const ebb_pair *files;
    size_t num_files;
    bool link_files; /* nothing will change those files, so hard links may stand for copies */
} ebb_checkpoint_options;

/* As ebb_checkpoint. With `no_wait`, the ranks agree on the result in a later ebb_step, or else in
 * the next collective call of this section or ebb_close. A failure is returned there, on all. */
ebb_status ebb_checkpoint_with(ebb_store *store, const ebb_checkpoint_options *options,
                               uint64_t *step);

/* Collective. Completes the last checkpoint that was started, and returns its result, even if
 * another call already has. `step`, which may be NULL, gets its step, or UINT64_MAX if there was
 * none. */
ebb_status ebb_wait_checkpoint(ebb_store *store, uint64_t *step);

/* Collective. An open trainer takes the rows, step and learning rates of a checkpoint: the one at
 * *step or else the newest, in `dir` or else under the store's path. `dir` is only read. It skips
 * the tables that the store lacks, converts dtypes, and starts the state of another optimizer anew.
 * `restored`, which may be NULL, gets the step. It refuses open batches, and verifies the
 * checkpoint before it changes anything. If it fails after that, only it and ebb_close work. */
ebb_status ebb_restore(ebb_store *store, const uint64_t *step, const char *dir, uint64_t *restored);

typedef struct ebb_restore_options {
    size_t size;
    const uint64_t *step;
    const char *dir;
    const ebb_pair *rename; /* the store's names for tables, by the checkpoint's */
    size_t num_rename;
    bool no_strict; /* a table that the checkpoint lacks stays as it is, and is not emptied */
} ebb_restore_options;

/* As ebb_restore. */
ebb_status ebb_restore_with(ebb_store *store, const ebb_restore_options *options,
                            uint64_t *restored);

/* Local. The attached files of the checkpoint that a reader serves, or that a trainer has opened or
 * restored, as {"files": {NAME: PATH, ...}, "origin": N}. N is alike for a checkpoint, its copies
 * and its conversions. A reader keeps those files from being pruned. Free *json with ebb_free. */
ebb_status ebb_files(ebb_store *store, char **json);

/* Local. Rewrites every file that holds a dead row, so that erased and expired rows' bytes are in
 * neither the scratch folder nor any later checkpoint. Older checkpoints keep them. */
ebb_status ebb_compact(ebb_store *store);

/* Local. The steps of the complete checkpoints under the path, oldest first. Writes at most
 * `capacity` of them, and sets *count to how many there are. */
ebb_status ebb_checkpoints(ebb_store *store, uint64_t *steps, size_t capacity, size_t *count);

/* Routed. Moves a readonly store to the newest checkpoint. Lookups go on meanwhile, each sees one
 * checkpoint, and the cache stays warm. `step`, which may be NULL, gets the step now served. It
 * gives EBB_INCOMPATIBLE if a new reader would have other tables, features or pooling. */
ebb_status ebb_refresh(ebb_store *store, uint64_t *step);

typedef struct ebb_refresh_options {
    size_t size;
    const uint64_t *step; /* of any checkpoint that is kept, older ones too. NULL: the newest */
} ebb_refresh_options;

/* As ebb_refresh. */
ebb_status ebb_refresh_with(ebb_store *store, const ebb_refresh_options *options, uint64_t *step);

typedef struct ebb_changes_options {
    size_t size;
    const char *table;
    /* The step of a checkpoint that is kept. If the path has reached that step more than once, the
     * call fails with EBB_NOT_FOUND, since the caller may have the rows of either. */
    uint64_t since;
} ebb_changes_options;

/* Use it on one thread. It is not affected by a refresh, and may outlive its store. */
typedef struct ebb_change_list ebb_change_list;

/* Local. Lists what has changed in this rank's rows, from that checkpoint to the one that a
 * readonly store serves. It may have a row that has not changed, but it omits none that has. */
ebb_status ebb_changes(ebb_store *store, const ebb_changes_options *options,
                       ebb_change_list **list);

/* Gives the next ids: at most `capacity`, and none only at the end. Either they have all been
 * *removed, or `values` gets their rows, as from ebb_items. No id is given twice. */
ebb_status ebb_changes_next(ebb_change_list *list, size_t capacity, uint64_t *ids, float *values,
                            size_t *count, bool *removed);
void ebb_changes_close(ebb_change_list *list);

/* ---- Converting and copying checkpoints between paths. All local, and with no store ---- */

/* Tables go by the source's names, and dtypes and optimizers by the config's. */
typedef struct ebb_convert_options {
    size_t size;
    const uint64_t *step;      /* NULL: the newest */
    const char *const *tables; /* those to keep. NULL: all */
    size_t num_tables;
    const ebb_pair *rename; /* new names */
    size_t num_rename;
    const ebb_pair *dtypes;
    size_t num_dtypes;
    const ebb_pair *optimizers; /* the state of another optimizer starts anew */
    size_t num_optimizers;
    const char *dtype, *optimizer; /* for the tables that those two lack. NULL: as in the source */
    bool skip_damaged;             /* leaves out damaged rows and attached files */
} ebb_convert_options;

typedef struct ebb_converted {
    size_t size;
    uint64_t step;
    uint64_t written, removed; /* rows, beside those of an earlier conversion that stay */
    uint64_t damaged;
} ebb_converted;

/* Streams a checkpoint into a new one under `dest`, which may be `source`, with its ranks, step,
 * clock, counts and attached files. If the newest there is such a conversion of the same store, it
 * writes only what differs. `options` and `converted` may be NULL. */
ebb_status ebb_convert(const char *source, const char *dest, const ebb_convert_options *options,
                       ebb_converted *converted);

typedef struct ebb_path ebb_path;

/* With `writer`, it creates the path and locks it as a trainer does. Use it on one thread. */
ebb_status ebb_path_open(const char *path, bool writer, ebb_path **opened);
void ebb_path_close(ebb_path *path);

/* Gives the folder of the checkpoint at *step, or else of the newest, and pins it: nothing prunes
 * it until the next ebb_path_hold or ebb_path_close. Free *folder with ebb_free. */
ebb_status ebb_path_hold(ebb_path *path, const uint64_t *step, char **folder);

/* For a writer. Renames `folder`, a copy of a checkpoint on the same file system, to be the path's
 * newest. It checks every byte first. With no `folder` it adds none. Either way, of the
 * checkpoints that this call has ever added it then keeps the newest `keep` steps. The path
 * remembers `keep`, and 0 stands for the last one, or else 2. A path in which a trainer has written
 * refuses a conversion, and another store's checkpoint. */
ebb_status ebb_path_add(ebb_path *path, const char *folder, uint32_t keep);

/* What a checkpoint's manifests list, as {"files": {"rank-0/SHARD": [SIZE, CRC], ...}, "step": N,
 * "origin": N, "tables": {NAME: DIM, ...}, "lineage": HEX or null}. The CRC of a MANIFEST or a
 * SHARD leaves out its last 4 bytes, which repeat it. */
ebb_status ebb_checkpoint_files(const char *folder, char **json);

/* The CRC-32C that ebb_checkpoint_files lists. `so_far` is the CRC of the earlier bytes, or 0. */
uint32_t ebb_checksum(uint32_t so_far, const void *bytes, size_t count);

/* ---- Statistics. All are this rank's, and count from open. They run beside lookups ---- */

typedef struct ebb_store_stats {
    size_t size;
    uint64_t step; /* steps ended */
    int rank;
    int world_size;
    uint64_t store_bytes; /* rows, buffers, and all that finds a row */
    uint64_t free_bytes;
    uint64_t total_bytes;
    uint64_t disk_bytes; /* in the files of the rows on disk, and of their index */
    uint64_t open_batches;
    uint64_t checks;
    uint64_t rounds;
    uint64_t emergencies;
    bool round_active;
    size_t history_len; /* the latest rounds, at most 1024 */
    double disk_wait_seconds;
    double rank_wait_seconds;
    double eviction_seconds; /* inside checks and rounds, their waits included */

    uint64_t disk_live_bytes;       /* the part of disk_bytes that is rows' newest versions */
    uint64_t disk_checkpoint_bytes; /* in files that only the path's checkpoints hold */
    uint64_t disk_free_bytes;       /* on the scratch folder's file system; 0 for a reader */
    uint64_t disk_written_bytes;    /* to new files, by spills, checkpoints and collection */
    uint64_t disk_spilled_bytes;    /* of the rows that spills and checkpoints handed over */
    uint64_t disk_forgotten_rows;   /* for `disk.limit` */

    double clock;            /* the store's, in the terms of ebb_step's `now`; 0 before any step */
    double seconds_in_calls; /* of this store, summed over threads, but for those of this section */
    double emergency_seconds;
    uint64_t peak_bytes;            /* of free_bytes, what the trainer takes within a step */
    uint64_t growth_bytes;          /* of the rows that come into memory in a step, of late */
    uint64_t rounds_by_trigger[8];  /* by the place of its EBB_TRIGGER_ bit; a round may have two */
    uint64_t disk_limit_bytes;      /* 0: none */
    double disk_growth;             /* in bytes a second, by the live rows of late */
    double disk_seconds_until_full; /* at that rate; -1 for never */
    bool checkpoint_active;         /* a background checkpoint is under way */

    uint64_t device_bytes;      /* of the GPU's cache */
    uint64_t device_used_bytes; /* the part that holds rows */
    uint64_t uncached_rows;     /* times that a row of a batch found no room there */
} ebb_store_stats;

/* A call's distinct ids each count once, in one of the hits, disk_reads, inserts and unknown. A
 * lookup on the CPU that is not routed counts every occurrence instead, in all of them. */
typedef struct ebb_table_stats {
    size_t size;
    uint64_t rows_in_memory;
    uint64_t row_bytes; /* of those rows, with their state, metadata and index */
    uint64_t inserts;
    uint64_t device_hits;
    uint64_t memory_hits;
    uint64_t disk_reads; /* rows that came back from the disk tier */
    uint64_t unknown;
    uint64_t spilled; /* moved to disk or, for a reader, evicted from its cache */
    uint64_t dropped; /* forgotten from memory, by `expire` or `action: drop` */

    uint64_t rows_on_disk;  /* and not in memory. For a reader, all the rows that it serves */
    uint64_t expired;       /* in memory, and on disk once the collector has found them */
    uint64_t added_bytes;   /* of the rows that have come into memory, new or from disk */
    uint64_t rounds_caused; /* see ebb_round_stats.tables */

    uint64_t rows_unadmitted; /* the part of rows_in_memory that has a count, but no vector yet */
    uint64_t zero_reads;      /* ids that read as zeros, counted as the hits are */
    double lr;
    double
        update_norm; /* the root mean square of the lengths of recent rows' changes, by a sample */
} ebb_table_stats;

enum {
    EBB_TRIGGER_FREE_MEM = 1,
    EBB_TRIGGER_MEM_UTIL = 2,
    EBB_TRIGGER_ID_COUNT = 4,
    EBB_TRIGGER_ITERATION = 8,
    EBB_TRIGGER_MANUAL = 16
};

enum { EBB_ROUND_TABLES = 8 };

typedef struct ebb_round_stats {
    size_t size;
    uint32_t triggers; /* EBB_TRIGGER_ bits */
    int cause_rank;    /* the first rank that was short of memory, or -1 */
    uint64_t start_step;
    uint64_t end_step; /* planned, while the round is active */
    uint64_t rows;     /* that left memory */
    uint64_t bytes_freed;

    double time;     /* of its start, in seconds since 1970 by the wall clock */
    double duration; /* in seconds from then to its end, or to its latest step */
    double seconds;  /* the part of that which the round itself took */
    /* The tables that caused it: those over their counts, and in a memory round those that grew
     * fastest. `tables` has the first of them, and then NULL. */
    size_t table_count;
    const char *tables[EBB_ROUND_TABLES];
} ebb_round_stats;

ebb_status ebb_stats(ebb_store *store, ebb_store_stats *stats);
ebb_status ebb_stats_table(ebb_store *store, const char *table, ebb_table_stats *stats);

/* `index` is below history_len, oldest first. */
ebb_status ebb_stats_round(ebb_store *store, size_t index, ebb_round_stats *stats);

typedef enum ebb_stats_format { EBB_STATS_JSON = 0, EBB_STATS_PROMETHEUS = 1 } ebb_stats_format;

/* All of the above as text. Free it with ebb_free. */
ebb_status ebb_stats_text(ebb_store *store, ebb_stats_format format, char **string);

typedef struct ebb_prometheus_options {
    size_t size;
    const char *store; /* every series gets this as its label `store`. NULL: no such label */
} ebb_prometheus_options;

/* As ebb_stats_text with EBB_STATS_PROMETHEUS, for a process that has several stores. */
ebb_status ebb_prometheus(ebb_store *store, const ebb_prometheus_options *options, char **string);

#ifdef __cplusplus
}
#endif

#endif
