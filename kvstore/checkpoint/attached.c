#include "kvstore/checkpoint/attached.h"

#include "kvstore/base/json.h"
#include "kvstore/checkpoint/contents.h"

#include <fcntl.h>
#include <unistd.h>

status attached_path(const char *path, checkpoint_id id, const char *name, file_path *file)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    return path_format(file, "%s/" ATTACHED_FOLDER "/%s", folder.chars, name);
}

status attached_add(const char *path, checkpoint_id id, const char *name, const char *from,
                    bool links, manifest *stored)
{
    file_path folder, to;
    stored_file added = {0};
    TRY(attached_path(path, id, "", &folder));
    TRY(attached_path(path, id, name, &to));
    TRY(folder_create(folder.chars));
    bool is_linked = links && linkat(AT_FDCWD, from, AT_FDCWD, to.chars, AT_SYMLINK_FOLLOW) == 0;
    TRY(is_linked ? file_sync(to.chars) : file_copy(from, to.chars));
    TRY(file_sync(folder.chars));
    TRY(file_measure(to.chars, &added.digest));
    TRY(alloc_string(&added.name, name));
    stored->attached[stored->attached_count++] = added;
    stored_files_sort(stored->attached, stored->attached_count);
    return STATUS_OK;
}

status attached_carry(const char *from_path, checkpoint_id from_id, const stored_file *listed,
                      const char *path, checkpoint_id id, manifest *stored)
{
    file_path from;
    TRY(attached_path(from_path, from_id, listed->name, &from));
    TRY(checkpoint_verify_file(from.chars, listed->digest));
    return attached_add(path, id, listed->name, from.chars, true, stored);
}

status attached_describe(const chosen_checkpoint *chosen, char **json)
{
    const manifest *stored = &chosen->stored;
    json_writer to = {0};
    json_open(&to, NULL, JSON_OBJECT);
    json_open(&to, "files", JSON_OBJECT);
    for (uint32_t i = 0; i < stored->attached_count && to.out.result == STATUS_OK; i++) {
        file_path file;
        to.out.result = attached_path(chosen->path, chosen->id, stored->attached[i].name, &file);
        json_string(&to, stored->attached[i].name, file.chars);
    }
    json_close(&to);
    json_count(&to, "origin", manifest_origin(stored));
    json_close(&to);
    return text_finish(&to.out, json);
}
