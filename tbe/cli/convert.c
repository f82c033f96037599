/* `ebbkv convert`. */
#include "tbe/cli/commands.h"

#include <inttypes.h>

status run_convert(const request *asked, report *out)
{
    ebb_convert_options options = {.size = sizeof options,
                                   .step = asked->step,
                                   .tables = asked->table_count ? asked->tables : NULL,
                                   .num_tables = asked->table_count,
                                   .rename = asked->renames,
                                   .num_rename = asked->rename_count,
                                   .dtypes = asked->dtypes,
                                   .num_dtypes = asked->dtype_count,
                                   .optimizers = asked->optimizers,
                                   .num_optimizers = asked->optimizer_count,
                                   .dtype = asked->dtype,
                                   .optimizer = asked->optimizer,
                                   .skip_damaged = asked->skip_damaged};
    ebb_converted done = {.size = sizeof done};
    TRY((status)ebb_convert(asked->subject, asked->subjects[1], &options, &done));
    text_append(&out->plain,
                "%s has the checkpoint at step %" PRIu64 ": wrote %" PRIu64
                " rows, and removed %" PRIu64 "\n",
                asked->subjects[1], done.step, done.written, done.removed);
    if (done.damaged)
        text_append(&out->plain, "  left out %" PRIu64 " damaged rows\n", done.damaged);
    json_count(&out->json, "step", done.step);
    json_count(&out->json, "written", done.written);
    json_count(&out->json, "removed", done.removed);
    json_count(&out->json, "damaged", done.damaged);
    return STATUS_OK;
}
