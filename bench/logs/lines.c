#include "bench/logs/lines.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/arith.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BUFFER_BYTES = 4 * MAX_LINE_BYTES };

/* Moves the unread bytes to the front of the buffer, and fills the rest from the file. */
static status refill(line_reader *reader)
{
    size_t kept = reader->end - reader->start;
    memmove(reader->bytes, reader->bytes + reader->start, kept);
    int count = gzread(reader->file, reader->bytes + kept, BUFFER_BYTES - kept);
    reader->start = 0;
    reader->end = kept + MAX(count, 0);
    reader->bytes[reader->end] = '\0';
    reader->exhausted = count <= 0;
    /* Checked after every read, since zlib 1.3.2 forgets a truncation at the next read. */
    int cause = errno, error;
    (void)gzerror(reader->file, &error);
    if (error == Z_OK) return STATUS_OK;
    if (error == Z_ERRNO) return FAIL(STATUS_IO_ERROR, "cannot read: %s", strerror(cause));
    return FAIL(STATUS_CORRUPT, "the gzip data is %s",
                error == Z_BUF_ERROR ? "cut short" : "damaged");
}

static status refuse_other_formats(const char *start)
{
    static const struct {
        const char *magic, *advice;
    } formats[] = {
        {"\xff\xfe", "UTF-16 text; convert it with iconv -f UTF-16 -t UTF-8"},
        {"\xfe\xff", "UTF-16 text; convert it with iconv -f UTF-16 -t UTF-8"},
        {"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"},
        {"BZh9", "bzip2 data; pipe it through bzcat"},
        {"\3757zXZ", "xz data; pipe it through xzcat"},
        {"\x28\xb5\x2f\xfd", "zstd data; pipe it through zstdcat"},
        {"PAR1", "a Parquet file; save it as CSV"},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strncmp(start, formats[i].magic, strlen(formats[i].magic)) == 0)
            return FAIL(STATUS_INVALID_ARGUMENT, "this is %s", formats[i].advice);
    return STATUS_OK;
}

status lines_open(line_reader *reader, const char *path)
{
    *reader = (line_reader){0};
    TRY(ALLOC(reader->bytes, BUFFER_BYTES + 1));
    int descriptor = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return FAIL(STATUS_IO_ERROR, "cannot open: %s", strerror(errno));
    reader->file = gzdopen(descriptor, "rb");
    if (!reader->file) {
        close(descriptor);
        return FAIL(STATUS_NO_MEMORY, "out of memory");
    }
    TRY(refill(reader));
    return refuse_other_formats(reader->bytes);
}

void lines_close(line_reader *reader)
{
    if (reader->file) gzclose(reader->file);
    free(reader->bytes);
    *reader = (line_reader){0};
}

status lines_preview(const line_reader *reader, line_reader *ahead)
{
    *ahead = (line_reader){
        .end = reader->end - reader->start, .exhausted = true, .after_cr = reader->after_cr};
    TRY(ALLOC(ahead->bytes, ahead->end + 1));
    memcpy(ahead->bytes, reader->bytes + reader->start, ahead->end);
    return STATUS_OK;
}

status lines_next(line_reader *reader, char **line)
{
    *line = NULL;
    reader->number++;
    size_t length;
    for (;;) {
        if (reader->after_cr && reader->start < reader->end) {
            reader->start += reader->bytes[reader->start] == '\n';
            reader->after_cr = false;
        }
        length = strcspn(reader->bytes + reader->start, "\r\n");
        if (length > MAX_LINE_BYTES)
            return FAIL(STATUS_INVALID_ARGUMENT, "the line is longer than the limit of %d bytes",
                        MAX_LINE_BYTES);
        if (reader->start + length < reader->end || reader->exhausted) break;
        TRY(refill(reader));
    }
    if (reader->start == reader->end) return STATUS_OK;
    char *first = reader->bytes + reader->start;
    bool is_ended = reader->start + length < reader->end;
    if (is_ended && first[length] == '\0')
        return FAIL(STATUS_INVALID_ARGUMENT, "the line has a zero byte, so this is not UTF-8 text");
    reader->after_cr = first[length] == '\r';
    first[length] = '\0';
    reader->start += length + is_ended;
    /* A byte order mark can start any line, where files were joined. */
    *line = strncmp(first, "\xef\xbb\xbf", 3) == 0 ? first + 3 : first;
    return STATUS_OK;
}
