/* The user's files in a checkpoint, such as a model's dense weights. */
#pragma once

#include "kvstore/checkpoint/checkpoint.h"

/* Brings a file into a checkpoint that is being written, and lists it in `stored`, which must have
 * room for it. `links` is for a file that nothing will change. */
status attached_add(const char *path, checkpoint_id id, const char *name, const char *from,
                    bool links, manifest *stored);

/* As attached_add, for a file that another checkpoint lists. A damaged one is refused. */
status attached_carry(const char *from_path, checkpoint_id from_id, const stored_file *listed,
                      const char *path, checkpoint_id id, manifest *stored);

status attached_path(const char *path, checkpoint_id id, const char *name, file_path *file);

/* As JSON: {"files": {NAME: PATH, ...}, "origin": manifest_origin}. Free *json. */
status attached_describe(const chosen_checkpoint *chosen, char **json);
