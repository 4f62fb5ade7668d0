/*
 * limits: the MiB/s at which one process can send a cached file to another on loopback.
 *
 * Usage: limits sendfile|copy|gso FILE SECONDS
 *
 *   sendfile   TCP
 *   copy       TCP, pread and write
 *   gso        UDP, pread and GSO batches of 4 KiB packets; the receiver has GRO and paces the sender
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/udp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20, PACKET = 4096, TRAIN = 15 * PACKET };

static char buffer[MIB];

static long check(long result, const char *what) {
    if (result < 0) err(1, "%s", what);
    return result;
}

static void set(int sock, int level, int name, int value) {
    check(setsockopt(sock, level, name, &value, sizeof value), "setsockopt");
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

/* Over UDP, the sender stays at most two of these acknowledgements ahead. */
static void receive(int sock, int is_udp, size_t ack_bytes) {
    struct sockaddr_in from;
    for (size_t unacknowledged = 0;;) {
        socklen_t len = sizeof from;
        unacknowledged += check(recvfrom(sock, buffer, MIB, 0, &from, &len), "receive");
        for (; is_udp && unacknowledged >= ack_bytes; unacknowledged -= ack_bytes)
            check(sendto(sock, "", 1, 0, &from, len), "acknowledge");
    }
}

int main(int argc, char **argv) {
    if (argc != 4) errx(2, "usage: limits sendfile|copy|gso FILE SECONDS");
    int is_udp = !strcmp(argv[1], "gso"), is_sendfile = !strcmp(argv[1], "sendfile");
    int file = check(open(argv[2], O_RDONLY), argv[2]), type = is_udp ? SOCK_DGRAM : SOCK_STREAM;
    off_t size = lseek(file, 0, SEEK_END) / MIB * MIB;

    struct sockaddr_in to = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int in = socket(AF_INET, type, 0), out = socket(AF_INET, type, 0), room = 0;
    check(bind(in, &to, sizeof to), "bind");
    check(getsockname(in, &to, &(socklen_t){sizeof to}), "getsockname");
    if (is_udp) {
        set(in, SOL_UDP, UDP_GRO, 1);
        set(in, SOL_SOCKET, SO_RCVBUF, 4 * MIB);
        set(out, SOL_UDP, UDP_SEGMENT, PACKET);
        check(getsockopt(in, SOL_SOCKET, SO_RCVBUF, &room, &(socklen_t){sizeof room}), "getsockopt");
    } else {
        check(listen(in, 1), "listen");
    }
    size_t ack_bytes = room / 8, sent = 0, acknowledged = 0;
    check(connect(out, &to, sizeof to), "connect");
    pid_t receiver = check(fork(), "fork");
    if (!receiver) receive(is_udp ? in : check(accept(in, NULL, NULL), "accept"), is_udp, ack_bytes);

    double start = now(), seconds = atof(argv[3]);
    alarm(seconds + 30); /* A lost packet would leave us waiting. */
    while (now() < start + seconds) {
        off_t offset = sent % size;
        if (is_sendfile) {
            sent += check(sendfile(out, file, &offset, MIB), "sendfile");
            continue;
        }
        for (; is_udp && sent - acknowledged > 2 * ack_bytes; acknowledged += ack_bytes)
            check(recv(out, buffer, 1, 0), "await an acknowledgement");
        size_t len = check(pread(file, buffer, is_udp ? TRAIN : MIB, offset), "pread");
        sent += check(write(out, buffer, len), "write");
    }
    printf("%.0f\n", sent / (now() - start) / MIB);
    kill(receiver, SIGKILL);
}
