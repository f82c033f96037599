#include "tbe/cli/npy_input.h"

#include "kvstore/row/half.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_DICT_BYTES = 4096 };

#define REFUSE(file, format, ...)                                                                  \
    FAIL(STATUS_INVALID_ARGUMENT, "%s " format, (file)->path, ##__VA_ARGS__)

static status read_bytes(const npy_input *file, void *bytes, size_t count)
{
    if (fread(bytes, 1, count, file->stream) == count) return STATUS_OK;
    return ferror(file->stream) ? file_error("read", file->path) : REFUSE(file, "is cut short");
}

/* The magic string and the version; then the dict's length, of 4 bytes after version 1. */
static status read_dict(const npy_input *file, char *dict)
{
    unsigned char start[8] = {0};
    uint32_t length = 0;
    status result = read_bytes(file, start, sizeof start);
    if (result == STATUS_IO_ERROR) return result;
    if (memcmp(start, "PK\3\4", 4) == 0)
        return REFUSE(file, "is an archive, as from np.savez or torch.save; np.save the one array");
    if (memcmp(start, "\x93NUMPY", 6) != 0) return REFUSE(file, "is not a NumPy .npy file");
    TRY(read_bytes(file, &length, start[6] == 1 ? 2 : 4));
    if (length >= MAX_DICT_BYTES) return REFUSE(file, "is not a plain array");
    dict[length] = '\0';
    return read_bytes(file, dict, length);
}

/* What follows the key, or "". */
static const char *value_of(const char *dict, const char *key)
{
    const char *at = strstr(dict, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

/* Gives the number of dimensions, or -1, and the first two. */
static int parse_shape(const char *at, uint64_t *sizes)
{
    int count = 0;
    if (*at++ != '(') return -1;
    for (char *end; isdigit((unsigned char)*at); at = end + strspn(end, "L, ")) {
        uint64_t size = strtoull(at, &end, 10);
        if (count < 2) sizes[count] = size;
        count++;
    }
    return *at == ')' ? count : -1;
}

/* A pipe has no size, and is found short only when it ends. */
static status check_size(const npy_input *file)
{
    struct stat info;
    if (fstat(fileno(file->stream), &info) != 0) return file_error("look at", file->path);
    uint64_t items = (uint64_t)(info.st_size - ftello(file->stream)) / file->item_bytes;
    if (!S_ISREG(info.st_mode) || !file->columns || items / file->columns >= file->rows)
        return STATUS_OK;
    return REFUSE(file, "is cut short: it has %" PRIu64 " of its %" PRIu64 " rows",
                  items / file->columns, file->rows);
}

static status refuse_type(const npy_input *file, const char *descr, const char *wanted)
{
    if (*descr == '[') return REFUSE(file, "has named fields, but must have plain %s", wanted);
    int kind = *descr ? descr[1] : 0;
    const char *meaning = kind == 'O'                  ? " (Python objects)"
                          : kind == 'U' || kind == 'S' ? " (text)"
                          : *descr == '>'              ? " (big-endian)"
                                                       : "";
    return REFUSE(file, "has the type %.*s%s, but must have %s", (int)strcspn(descr, "'\","), descr,
                  meaning, wanted);
}

static status open_array(npy_input *file, const char *path, int dimensions, const char *types,
                         const char *wanted)
{
    file->path = path;
    TRY(path_check_local(path));
    file->stream = fopen(path, "rbe");
    if (!file->stream) return file_error("open", path);
    char dict[MAX_DICT_BYTES], type[4];
    TRY(read_dict(file, dict));
    const char *descr = value_of(dict, "descr");
    (void)snprintf(type, sizeof type, "%s", descr);
    if (strcspn(descr, "'\",") != 3 || !strchr("<|", type[0]) || !strstr(types, type))
        return refuse_type(file, descr, wanted);
    file->kind = type[1];
    file->item_bytes = (size_t)(type[2] - '0');

    uint64_t sizes[2] = {0, 1};
    const char *shape = value_of(dict, "shape");
    int found = parse_shape(shape, sizes);
    if (dimensions == 1 && found == 2 && (sizes[0] == 1 || sizes[1] == 1)) {
        found = 1;
        sizes[0] *= sizes[1];
        sizes[1] = 1;
    }
    if (found != dimensions)
        return REFUSE(file, "has the shape %.*s), but must have %s", (int)strcspn(shape, ")"),
                      shape, dimensions == 1 ? "one dimension" : "two dimensions");
    file->rows = sizes[0];
    file->columns = sizes[1];
    file->is_fortran =
        *value_of(dict, "fortran_order") == 'T' && file->rows > 1 && file->columns > 1;
    file->start = ftello(file->stream);
    if (file->is_fortran && file->start < 0)
        return REFUSE(file, "is in Fortran order, which cannot be read from a pipe");
    return check_size(file);
}

status npy_open_ids(npy_input *file, const char *path)
{
    return open_array(file, path, 1, "<u8<i8<u4<i4<u2<i2|u1|i1", "integers");
}

status npy_open_rows(npy_input *file, const char *path)
{
    return open_array(file, path, 2, "<f4<f2<f8", "float16, float32 or float64");
}

void npy_input_close(npy_input *file)
{
    if (file->stream) (void)fclose(file->stream);
    buffer_free(&file->raw);
}

static status read_raw(npy_input *file, size_t items)
{
    TRY(buffer_reserve(&file->raw, items * file->item_bytes));
    return read_bytes(file, file->raw.data, items * file->item_bytes);
}

status npy_read_ids(npy_input *file, size_t count, uint64_t *ids)
{
    TRY(read_raw(file, count));
    size_t width = file->item_bytes;
    uint64_t sign = file->kind == 'i' ? UINT64_C(1) << (8 * width - 1) : 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)file->raw.data + i * width, width);
        ids[i] = (bits ^ sign) - sign;
    }
    return STATUS_OK;
}

/* Puts the next items `stride` floats apart. */
static status read_floats(npy_input *file, size_t items, float *values, size_t stride)
{
    TRY(read_raw(file, items));
    dtype type = file->item_bytes == sizeof(float) ? DTYPE_FP32 : DTYPE_FP16;
    for (size_t i = 0; i < items; i++)
        values[i * stride] = file->item_bytes == sizeof(double)
                                 ? (float)((const double *)file->raw.data)[i]
                                 : weight_at(file->raw.data, type, i);
    return STATUS_OK;
}

status npy_read_rows(npy_input *file, size_t count, float *values)
{
    if (!file->is_fortran) return read_floats(file, count * file->columns, values, 1);
    for (uint64_t column = 0; column < file->columns; column++) {
        uint64_t offset = (column * file->rows + file->rows_read) * file->item_bytes;
        if (fseeko(file->stream, file->start + (off_t)offset, SEEK_SET) != 0)
            return file_error("read", file->path);
        TRY(read_floats(file, count, values + column, file->columns));
    }
    file->rows_read += count;
    return STATUS_OK;
}

status npy_check_end(const npy_input *file)
{
    if (fgetc(file->stream) == EOF) return STATUS_OK;
    return REFUSE(file,
                  "goes on after its %" PRIu64
                  " rows, as when np.save is called on it more than once; save one array",
                  file->rows);
}
