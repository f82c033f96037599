#include "bench/speed/replay.h"

#include "bench/base/ranks.h"
#include "kvstore/base/files.h"
#include "kvstore/base/folders.h"

#include <stdlib.h>
#include <unistd.h>

static status cannot(const char *verb)
{
    return FAIL(STATUS_IO_ERROR, "cannot %s the log's ids in %s: %m", verb, temporary_folder());
}

static status create_file(replay *log)
{
    file_path path;
    TRY(path_format(&path, "%s/ebbkv-bench-XXXXXX", temporary_folder()));
    int descriptor = mkstemp(path.chars);
    if (descriptor < 0) return cannot("keep");
    (void)unlink(path.chars);
    log->file = fdopen(descriptor, "w+");
    if (!log->file) (void)close(descriptor);
    return log->file ? STATUS_OK : cannot("keep");
}

static status write_batches(replay *log, example_source *source, example_batch *read)
{
    size_t fields = log->schema.field_count, first = ranks_self() * log->batch;
    for (;; log->batches++) {
        TRY(source_next(source, read));
        if (read->count < source->options->batch) break;
        (void)fwrite(&read->time, sizeof read->time, 1, log->file);
        for (size_t field = 0; field < fields; field++)
            for (size_t i = first; i < first + log->batch; i++)
                (void)fwrite(&read->ids[i * fields + field], sizeof(uint64_t), 1, log->file);
        if (ferror(log->file)) return cannot("keep");
    }
    return fflush(log->file) == 0 ? STATUS_OK : cannot("keep");
}

status replay_record(replay *log, example_source *source, uint64_t batch)
{
    log->schema = source->schema;
    log->batch = batch;
    TRY(create_file(log));
    example_batch read = {0};
    status result = ALLOC(read.labels, source->options->batch);
    if (result == STATUS_OK)
        result = ALLOC(read.ids, source->options->batch * log->schema.field_count);
    if (result == STATUS_OK) result = write_batches(log, source, &read);
    free(read.labels);
    free(read.ids);
    return result;
}

void replay_close(replay *log)
{
    if (log->file) (void)fclose(log->file);
    log->file = NULL;
}

/* `first` and `count` are in words of 8 bytes, from the start of batch `index`. */
static status read_words(const replay *log, uint64_t index, size_t first, size_t count, void *words)
{
    uint64_t start = index * (1 + log->schema.field_count * log->batch) + first;
    ssize_t bytes = pread(fileno(log->file), words, 8 * count, (off_t)(8 * start));
    return bytes == (ssize_t)(8 * count) ? STATUS_OK : cannot("read");
}

status replay_time(const replay *log, uint64_t index, double *time)
{
    return read_words(log, index, 0, 1, time);
}

status replay_ids(const replay *log, uint64_t index, size_t field, uint64_t *ids)
{
    return read_words(log, index, 1 + field * log->batch, log->batch, ids);
}
