/* The descriptors that stores keep open. They stay within half of the process's limit, since the
 * trainer needs some too. A forked child closes them, or it would keep deleted files' space. */
#pragma once

enum { NO_DESCRIPTOR = -1 };

/* How many more may be kept. */
long descriptors_spare(void);

/* Counts descriptors that a library keeps. A negative count gives them back. */
void descriptors_reserve(long count);

/* As open and close. descriptor_close takes NO_DESCRIPTOR too. */
int descriptor_open(const char *path, int flags);
void descriptor_close(int descriptor);
