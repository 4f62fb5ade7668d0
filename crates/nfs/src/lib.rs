//! Wire types of NFS, MOUNT and rpcbind.
