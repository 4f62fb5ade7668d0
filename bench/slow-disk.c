/* A FUSE file system of one file of zeros, /file, whose every read, write and fsync takes 100 ms. */
#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fuse3/fuse.h>
#include <string.h>
#include <unistd.h>

enum { DELAY_US = 100 * 1000 };

static void *start(struct fuse_conn_info *, struct fuse_config *config) {
    config->attr_timeout = config->entry_timeout = 3600;
    return NULL;
}

static int attributes(const char *path, struct stat *out, struct fuse_file_info *) {
    if (!strcmp(path, "/"))
        *out = (struct stat){.st_mode = S_IFDIR | 0755, .st_nlink = 2};
    else if (!strcmp(path, "/file"))
        *out = (struct stat){.st_mode = S_IFREG | 0666, .st_nlink = 1, .st_size = 1L << 40};
    else
        return -ENOENT;
    return 0;
}

static int slow_read(const char *, char *data, size_t len, off_t, struct fuse_file_info *) {
    usleep(DELAY_US);
    memset(data, 0, len);
    return len;
}

static int slow_write(const char *, const char *, size_t len, off_t, struct fuse_file_info *) {
    usleep(DELAY_US);
    return len;
}

static int slow_fsync(const char *, int, struct fuse_file_info *) { return usleep(DELAY_US); }

int main(int argc, char **argv) {
    static const struct fuse_operations operations = {
        .init = start, .getattr = attributes, .read = slow_read, .write = slow_write, .fsync = slow_fsync};
    return fuse_main(argc, argv, &operations, NULL);
}
