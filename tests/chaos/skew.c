/* Preloaded into a worker, this moves the wall clock of Python and of the SDK's core alike. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    static long skew;
    if (!real) {
        skew = atol(getenv("CHAOS_SKEW"));
        real = dlsym(RTLD_NEXT, "clock_gettime");
    }
    int failed = real(clock, time);
    if (!failed && clock == CLOCK_REALTIME) time->tv_sec += skew;
    return failed;
}
