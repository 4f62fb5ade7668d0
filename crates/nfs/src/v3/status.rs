// RFC 1813 §2.6.
crate::status::statuses! {
    /// Why a procedure failed: an `nfsstat3` or `mountstat3` other than OK, known to us or not.
    "NFS3ERR_";
    PERM = 1, PermissionDenied, "operation not permitted";
    NOENT = 2, NotFound, "no such file or directory";
    IO = 5, Other, "input/output error on the server";
    NXIO = 6, Other, "no such device or address";
    ACCES = 13, PermissionDenied, "permission denied";
    EXIST = 17, AlreadyExists, "file exists";
    XDEV = 18, CrossesDevices, "not on the same file system";
    NODEV = 19, Other, "no such device";
    NOTDIR = 20, NotADirectory, "not a directory";
    ISDIR = 21, IsADirectory, "is a directory";
    INVAL = 22, InvalidInput, "invalid argument";
    FBIG = 27, FileTooLarge, "file too large";
    NOSPC = 28, StorageFull, "no space left on the server";
    ROFS = 30, ReadOnlyFilesystem, "read-only file system";
    MLINK = 31, TooManyLinks, "too many hard links";
    NAMETOOLONG = 63, InvalidFilename, "file name too long";
    NOTEMPTY = 66, DirectoryNotEmpty, "directory not empty";
    DQUOT = 69, QuotaExceeded, "disk quota exceeded";
    STALE = 70, StaleNetworkFileHandle, "stale file handle";
    REMOTE = 71, Other, "the file lies on yet another server";
    BADHANDLE = 10001, StaleNetworkFileHandle, "malformed file handle";
    NOT_SYNC = 10002, Other, "the file changed in the meantime";
    BAD_COOKIE = 10003, Other, "the position in the directory is no longer valid";
    NOTSUPP = 10004, Unsupported, "operation not supported";
    TOOSMALL = 10005, InvalidInput, "the reply does not fit the size asked for";
    SERVERFAULT = 10006, Other, "internal error on the server";
    BADTYPE = 10007, Unsupported, "the server cannot create that type of file";
    JUKEBOX = 10008, ResourceBusy, "the server is busy; try again later";
}
