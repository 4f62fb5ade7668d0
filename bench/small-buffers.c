/* For LD_PRELOAD: socket buffers as under Linux's default net.core.rmem_max and wmem_max, which
 * cannot be lowered for one network namespace. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static const int MOST = 208 * 1024;

int setsockopt(int fd, int level, int name, const void *value, socklen_t len) {
    if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF) && *(const int *)value > MOST)
        value = &MOST;
    return syscall(SYS_setsockopt, fd, level, name, value, len);
}
