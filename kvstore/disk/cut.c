#include "kvstore/disk/cut.h"

#include "kvstore/disk/sorted_index.h"

#include <stdlib.h>

static status begin_epoch(run_set *set)
{
    rules_prune(&set->rules, set->run_count ? run_at(set, 0)->first_address : set->next_address);
    TRY(rules_copy(&set->rules, &set->cut_rules));
    for (size_t i = 0; i < set->run_count; i++) TRY(run_watch(run_at(set, i)));
    locator fresh;
    TRY(locator_init(&fresh, set->table_count, set->next_address));
    locator_free(&set->earlier);
    set->earlier = set->recent;
    set->recent = fresh;
    set->epoch++;
    set->cut_is_open = true;
    return STATUS_OK;
}

static void end_cut(run_set *set)
{
    set->cut_is_open = false;
    rules_free(&set->cut_rules);
    for (size_t i = 0; i < set->run_count; i++) run_unwatch(run_at(set, i));
}

status cut_open(run_set *set)
{
    pthread_mutex_lock(&set->lock);
    ASSERT(!set->cut_is_open);
    bool last_was_given_up = set->earlier.count || set->frozen_earlier.tables;
    pthread_mutex_unlock(&set->lock);
    if (last_was_given_up) TRY(index_flush_now(set, true));
    pthread_mutex_lock(&set->lock);
    status result = begin_epoch(set);
    if (result != STATUS_OK) end_cut(set);
    pthread_mutex_unlock(&set->lock);
    return result;
}

void cut_close(run_set *set)
{
    pthread_mutex_lock(&set->lock);
    if (set->cut_is_open) end_cut(set);
    pthread_mutex_unlock(&set->lock);
}

static status list_runs(run_set *set, cut_files *files)
{
    TRY(ALLOC(files->runs, set->run_count));
    TRY(ALLOC(files->copies, set->run_count));
    for (size_t i = 0; i < set->run_count; i++)
        if (is_before_cut(set, run_at(set, i)->epoch))
            files->runs[files->run_count++] = ((listed_run *)set->runs.data)[i];
    files->index = index_retain(set);
    files->next_address = set->next_address;
    return STATUS_OK;
}

/* From here on the two bitmaps have every bit that could still be noted in them, so they can be
 * read with no lock. */
static run run_at_cut(run *rows)
{
    bool any_resident = false;
    for (size_t i = 0; i < bitmap_words(rows->rows); i++) {
        rows->was_live[i] |= rows->live[i];
        if (rows->resident) any_resident |= (rows->was_resident[i] |= rows->resident[i]) != 0;
    }
    run copy = *rows;
    copy.live = rows->was_live;
    copy.resident = any_resident ? rows->was_resident : NULL;
    return copy;
}

status cut_list_files(run_set *set, cut_files *files)
{
    TRY(index_flush(set, true));
    pthread_mutex_lock(&set->lock);
    status result = list_runs(set, files);
    pthread_mutex_unlock(&set->lock);
    for (uint32_t i = 0; i < files->run_count; i++) {
        pthread_mutex_lock(&set->lock);
        files->copies[i] = run_at_cut(files->runs[i].rows);
        pthread_mutex_unlock(&set->lock);
        files->runs[i].rows = &files->copies[i];
    }
    return result;
}

void cut_files_free(run_set *set, cut_files *files)
{
    pthread_mutex_lock(&set->lock);
    if (files->index) index_release(files->index);
    pthread_mutex_unlock(&set->lock);
    free(files->runs);
    free(files->copies);
}
