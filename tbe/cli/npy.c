#include "tbe/cli/npy.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* The magic string, version 1.0, the length of the rest, and a Python dict padded with spaces. */
enum { HEADER_BYTES = 128, DICT_BYTES = HEADER_BYTES - 10 };

static const struct {
    const char *descr;
    size_t bytes;
} TYPES[] = {[NPY_ID] = {"<u8", 8}, [NPY_FLOAT] = {"<f4", 4}, [NPY_BYTE] = {"|u1", 1}};

static status write_header(const npy_file *file)
{
    char columns[16] = "", dict[DICT_BYTES];
    if (file->columns) (void)snprintf(columns, sizeof columns, " %u", file->columns);
    (void)snprintf(dict, sizeof dict,
                   "{'descr': '%s', 'fortran_order': False, 'shape': (%" PRIu64 ",%s), }",
                   TYPES[file->type].descr, file->rows, columns);
    if (fseek(file->stream, 0, SEEK_SET) != 0 ||
        fprintf(file->stream, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, DICT_BYTES, 0, DICT_BYTES - 1,
                dict) < 0)
        return file_error("write", file->partial_path.chars);
    return STATUS_OK;
}

status npy_create(npy_file *file, const char *path, npy_type type, uint32_t columns)
{
    file->type = type;
    file->columns = columns;
    TRY(path_format(&file->path, "%s", path));
    TRY(path_format(&file->partial_path, "%s.partial", path));
    file->stream = fopen(file->partial_path.chars, "wbe");
    return file->stream ? write_header(file) : file_error("create", file->partial_path.chars);
}

status npy_append(npy_file *file, const void *row)
{
    size_t bytes = (file->columns ? file->columns : 1) * TYPES[file->type].bytes;
    if (fwrite(row, bytes, 1, file->stream) != 1)
        return file_error("write", file->partial_path.chars);
    file->rows++;
    return STATUS_OK;
}

status npy_finish(npy_file *file)
{
    TRY(write_header(file));
    if (fflush(file->stream) != 0) return file_error("write", file->partial_path.chars);
    return file_sync(file->partial_path.chars);
}

status npy_publish(npy_file *file)
{
    return file_rename(file->partial_path.chars, file->path.chars);
}

void npy_close(npy_file *file)
{
    if (!file->stream) return;
    (void)fclose(file->stream);
    (void)unlink(file->partial_path.chars);
}
