# Mounts and unmounts disks under a running server. It runs in namespaces of its own.
ip link set lo up
mount -t tmpfs -o mode=755 site /srv
mkdir -p /srv/{plain/sub,guarded,outer/inner,disk,dir}
echo text >file

serve() {
  rm -f ready
  "$FLITFS" serve --state-dir "state$((++servers))" --ready-file ready --transport tcp "$@" 2>log &
  await test -e ready
}
stop() { kill $! && wait $!; }
put() { "$FLITFS" cp --transport tcp file "nfs://127.0.0.1$1" 2>/dev/null; }
refused() { ! "$FLITFS" ls --transport tcp "nfs://127.0.0.1$1" &>/dev/null; }
trap 'cat log' EXIT
servers=0

cat >exports <<'EXPORTS'
/srv/plain       localhost(rw,no_root_squash)
/srv/guarded     localhost(rw,no_root_squash,mountpoint)
/srv/outer       localhost(rw,no_root_squash)
/srv/outer/inner localhost(rw,no_root_squash,mountpoint)
/srv/disk/data   localhost(rw,no_root_squash)
EXPORTS
serve --exports exports
put /srv/plain/before
for path in guarded outer/inner disk/data; do refused /srv/$path; done

# A write either reaches the disk or fails, however soon after the mount it comes.
for path in plain guarded outer/inner disk; do mount -t tmpfs disk /srv/$path; done
mkdir /srv/disk/data
for path in plain guarded outer/inner disk/data; do
  await put /srv/$path/after
  same "$(ls /srv/$path)" after
done

# The same directory on a new mount keeps its state.
mount --bind /srv/plain /srv/plain
await put /srv/plain/bound
umount --lazy /srv/plain

for path in plain guarded outer/inner disk; do umount --lazy /srv/$path; done
for path in guarded outer/inner disk/data; do await refused /srv/$path; done
await put /srv/plain/last
same "$(cd /srv && find . -type f | sort | xargs)" "./plain/before ./plain/last"
if grep -F 'another flitfs server' log; then false; fi
stop

serve /srv/dir --rw --no-root-squash
put /before
mount -t tmpfs disk /srv/dir
await put /after
same "$(ls /srv/dir)" after
umount --lazy /srv/dir
# Nobody chose to serve a FUSE mount that is private to its owner.
mkdir secrets
cc -o mirror "$PROJECT/crates/server/tests/fixtures/mirror.c" -lfuse3
MIRRORED=secrets ./mirror /srv/dir
await grep -q 'private to its owner' log
refused /
umount /srv/dir
await put /last
# A directory that is renamed stays in service.
mv /srv/dir /srv/renamed && mkdir /srv/dir
sleep 1.2
put /renamed
same "$(cd /srv/renamed && echo *)" "before last renamed"
stop
