#include "bench/base/gnuplot.h"

#include "bench/base/ranks.h"
#include "kvstore/base/files.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void gnuplot_define_string(text *definitions, const char *variable, const char *words)
{
    text_append(definitions, "%s = \"", variable);
    for (const unsigned char *at = (const unsigned char *)words; *at; at++) {
        /* gnuplot lets "&#x" and "]]>" through to the SVG, where they are markup, and release 6
         * expands "\U+". All other bytes go in octal, so that none is a quote or a backtick. */
        if (strchr("&>\\", *at))
            text_append(definitions, "&#x%x;", *at);
        else
            text_append(definitions, "\\%03o", *at < ' ' ? ' ' : *at);
    }
    text_append(definitions, "\"\n");
}

/* Files, and not pipes, so that neither process can block the other or die of SIGPIPE. */
static status run_gnuplot(FILE *input, FILE *output)
{
    char *const arguments[] = {"gnuplot", "--default-settings", "/dev/stdin", NULL};
    posix_spawn_file_actions_t streams;
    posix_spawn_file_actions_init(&streams);
    posix_spawn_file_actions_adddup2(&streams, fileno(input), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&streams, fileno(output), STDOUT_FILENO);
    pid_t child;
    int error = posix_spawnp(&child, arguments[0], &streams, NULL, arguments, environ), ending;
    posix_spawn_file_actions_destroy(&streams);
    if (error)
        return FAIL(STATUS_NOT_FOUND,
                    "--plot cannot run gnuplot: %s. Install gnuplot-nox (Debian, Ubuntu) or "
                    "gnuplot (conda-forge and others)",
                    strerror(error));
    if (waitpid(child, &ending, 0) == child && ending == 0) return STATUS_OK;
    return FAIL(STATUS_IO_ERROR, "--plot: gnuplot failed, or is older than release 5.4");
}

/* Appends what gnuplot prints to `svg`. gnuplot ignores a full disk, so it does not get the user's
 * file. */
static status draw(const char *definitions, const char *script, text *svg)
{
    FILE *input = tmpfile(), *output = tmpfile();
    bool ready = input && output && fprintf(input, "%s%s%s", definitions, style_gp, script) > 0 &&
                 fseek(input, 0, SEEK_SET) == 0;
    status result = ready ? run_gnuplot(input, output) : file_error("write", "a temporary file");
    if (result == STATUS_OK && fseek(output, 0, SEEK_SET) == 0) {
        char bytes[4096];
        while (!feof(output) && !ferror(output))
            text_append_bytes(svg, bytes, fread(bytes, 1, sizeof bytes, output));
    }
    if (input) (void)fclose(input);
    if (output) (void)fclose(output);
    return result == STATUS_OK ? svg->result : result;
}

static status open_on_first_rank(plot_file *plot)
{
    text unused = {0};
    status result = draw("", "", &unused);
    buffer_free(&unused.bytes);
    TRY(result);
    plot->file = fopen(plot->path, "ae");
    return plot->file ? STATUS_OK : file_error("write", plot->path);
}

status plot_file_open(plot_file *plot)
{
    if (!plot->path) return STATUS_OK;
    status result = ranks_self() == 0 ? open_on_first_rank(plot) : STATUS_OK;
    ranks_broadcast(&result, sizeof result);
    return result;
}

status plot_file_write(plot_file *plot, text *definitions, const char *script)
{
    char *defined;
    TRY(text_finish(definitions, &defined));
    text svg = {0};
    status result = draw(defined, script, &svg);
    free(defined);
    int file = fileno(plot->file);
    /* EINVAL: a pipe or a device, which has no old contents. */
    if (result == STATUS_OK && ftruncate(file, 0) != 0 && errno != EINVAL)
        result = file_error("write", plot->path);
    if (result == STATUS_OK) result = file_append(file, plot->path, svg.bytes.data, svg.length);
    buffer_free(&svg.bytes);
    plot_file_close(plot);
    return result;
}

void plot_file_close(plot_file *plot)
{
    if (plot->file) (void)fclose(plot->file);
    plot->file = NULL;
}
