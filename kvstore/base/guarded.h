/* Annotations for Clang's thread-safety analysis, which `make lint` runs. In C it cannot name a
 * mutex that is a field, so a global of type lock_role stands for the mutex of every instance. */
#pragma once

#ifdef __clang__
#define THREAD_SAFETY(annotation) __attribute__((annotation))
#else
#define THREAD_SAFETY(annotation)
#endif

typedef struct THREAD_SAFETY(capability("mutex")) lock_role lock_role;

#define GUARDED_BY(role) THREAD_SAFETY(guarded_by(role))
#define HOLDING(role) THREAD_SAFETY(requires_capability(role))
#define ACQUIRES(role) THREAD_SAFETY(acquire_capability(role))
#define RELEASES(role) THREAD_SAFETY(release_capability(role))
#define UNCHECKED THREAD_SAFETY(no_thread_safety_analysis)
