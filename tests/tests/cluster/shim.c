// Preloaded into a node, to inject faults below it. shim.rs describes each fault.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SECTOR_BYTES 4096
#define LARGE_SEGMENT_BYTES (256 << 10)
#define BAD_SECTOR "THIS SECTOR CANNOT BE READ"

static char *flag(char *path, const char *name) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("SHIM_DIRECTORY"), name);
    return path;
}

static int ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

static int is_segment(int file) {
    char link[64], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && ends_with(path, ".segment");
}

static int is_sync_held(int file) {
    char path[PATH_MAX];
    struct stat status;
    int is_large = !fstat(file, &status) && status.st_size >= LARGE_SEGMENT_BYTES;
    return !access(flag(path, "hold-syncs"), F_OK) &&
           (is_large || access(flag(path, "spare-small-segments"), F_OK));
}

int fdatasync(int file) {
    char path[PATH_MAX];
    while (is_sync_held(file) && is_segment(file)) {
        close(open(flag(path, "sync-is-held"), O_CREAT | O_WRONLY, 0600));
        usleep(10000);
    }
    if (is_segment(file) && !unlink(flag(path, "fail-sync"))) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fdatasync, file);
}

int open64(const char *name, int flags, ...) {
    char path[PATH_MAX];
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (!strcmp(name, "/proc/sys/vm/max_map_count") && !access(flag(path, "max-map-count"), F_OK)) {
        name = path;
    }
    while (flags & O_CREAT && ends_with(name, ".segment") && !access(flag(path, "hold-rolls"), F_OK)) {
        close(open(flag(path, "roll-is-held"), O_CREAT | O_WRONLY, 0600));
        usleep(10000);
    }
    return syscall(SYS_openat, AT_FDCWD, name, flags, mode);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    char path[PATH_MAX], thread[16];
    if (clock == CLOCK_REALTIME && !prctl(PR_GET_NAME, thread) && !strncmp(thread, "esker", 5) &&
        syscall(SYS_gettid) != getpid() && !unlink(flag(path, "fail-clock"))) {
        errno = EINVAL;
        return -1;
    }
    return syscall(SYS_clock_gettime, clock, time);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    typeof(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    char path[PATH_MAX];
    if (name && ends_with(name, ".test")) {
        if (!access(flag(path, "slow-names"), F_OK)) sleep(2);
        name = "127.0.0.1";
    }
    return real(name, service, hints, found);
}

// Returns 1 for a bad sector, 0 for a good one, and -1 past the end of the file.
static int is_bad(int file, off_t sector) {
    char front[sizeof BAD_SECTOR - 1] = {0};
    if (syscall(SYS_pread64, file, front, sizeof front, sector) <= 0) return -1;
    return !memcmp(front, BAD_SECTOR, sizeof front);
}

ssize_t pread64(int file, void *buffer, size_t count, off64_t start) {
    for (off_t at = start - start % SECTOR_BYTES; at < start + (off_t)count; at += SECTOR_BYTES) {
        if (is_bad(file, at) == 1) {
            errno = EIO;
            return -1;
        }
    }
    return syscall(SYS_pread64, file, buffer, count, start);
}

// A page past the end of a file raises SIGBUS, as one that can't be read does.
void *mmap64(void *wanted, size_t length, int protection, int flags, int file, off64_t start) {
    char *pages = (char *)syscall(SYS_mmap, wanted, length, protection, flags, file, start);
    for (size_t at = 0; file >= 0 && pages != MAP_FAILED && at < length; at += SECTOR_BYTES) {
        int bad = is_bad(file, start + at);
        if (bad < 0) break;
        if (bad) {
            int empty = memfd_create("bad-sector", MFD_CLOEXEC);
            syscall(SYS_mmap, pages + at, SECTOR_BYTES, PROT_READ, MAP_SHARED | MAP_FIXED, empty, 0);
            close(empty);
        }
    }
    return pages;
}
