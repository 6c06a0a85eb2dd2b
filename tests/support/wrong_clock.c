// Preloaded, this moves a process's wall clock by CLOCK_ERROR_SECONDS. Linux only.
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (result == 0 && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) {
        time->tv_sec += atol(getenv("CLOCK_ERROR_SECONDS"));
    }
    return result;
}
