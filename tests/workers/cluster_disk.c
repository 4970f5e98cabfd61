/* For LD_PRELOAD: files below $CLUSTER_DISK act as a cluster's. A block has 4 MiB, no pread gives more than
   5,000 bytes, and while the file $FAULT exists, the read that covers byte $FAULT_AT removes it and fails with EIO. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_on_cluster(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, getenv("CLUSTER_DISK"));
}

static int meets_fault(off_t offset, size_t size) {
    off_t at = atol(getenv("FAULT_AT"));
    if (at < offset || at >= offset + (off_t)size || unlink(getenv("FAULT"))) return 0;
    errno = EIO;
    return 1;
}

ssize_t pread64(int descriptor, void *buffer, size_t size, off64_t offset) {
    if (is_on_cluster(descriptor) && meets_fault(offset, size = size < 5000 ? size : 5000)) return -1;
    return syscall(SYS_pread64, descriptor, buffer, size, offset);
}

ssize_t pread(int descriptor, void *buffer, size_t size, off_t offset) {
    return pread64(descriptor, buffer, size, offset);
}

int fstat64(int descriptor, struct stat64 *status) {
    int failed = syscall(SYS_newfstatat, descriptor, "", status, AT_EMPTY_PATH);
    if (!failed && is_on_cluster(descriptor)) status->st_blksize = 4 << 20;
    return failed;
}

ssize_t read(int descriptor, void *buffer, size_t size) {
    if (is_on_cluster(descriptor) && meets_fault(lseek(descriptor, 0, SEEK_CUR), size)) return -1;
    return syscall(SYS_read, descriptor, buffer, size);
}
