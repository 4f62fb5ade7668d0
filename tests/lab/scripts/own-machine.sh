# Runs a command with ./run as /run and ./nfs as /var/lib/nfs. It needs a mount namespace of its own.
set -e
mkdir -p run/rpcbind nfs/sm nfs/sm.bak
mount --bind run /run
mount --bind nfs /var/lib/nfs
exec "$@"
