# Serves an overlayfs as $server_user inside the guest, as a container would, and mounts it with
# the printed NFSv3 command. Handles must outlive copy-up and a remount, but not their file.
cd "$(mktemp -d)"
mkdir -p lower/directory upper work merged
echo lower | tee lower/directory/file >lower/doomed
chown -R user: .
trap 'cat log' EXIT

start() {
  mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged
  # The guest's nfsd has port 2049, and its rxe has UDP port 4791.
  setpriv --reuid="$server_user" --regid="$server_user" --clear-groups flitfs serve merged --rw \
    --squash-to 1000:1000 --port 12049 --state-dir state --ready-file ready &>>log 3<&- 4<&- 5<&- &
  server=$!
  await test -e ready
  rm ready
}
stop() {
  kill -9 "$server"
  wait "$server" || true
  umount merged
}
# Reads an open file from its start, past the cache.
reread() { dd if="/dev/fd/$1" iflag=direct status=none; }
is_stale() { [[ $(reread "$1" 2>&1 || true) == *'Stale file handle'* ]]; }

start
grep -q 4791 log
eval "$(grep 'mount -t nfs -o vers=3' log)"
exec 3</mnt/directory/file 4</mnt/doomed
same "$(reread 3)" lower

echo remote >>/mnt/directory/file
test -e upper/directory/file
same "$(reread 3)" $'lower\nremote'
echo local >>merged/doomed
same "$(reread 4)" $'lower\nlocal'

echo first >merged/reused
exec 5</mnt/reused

# An open file keeps its inode, so the server must be gone for the number to be used again.
stop
inode=$(stat -c %i upper/reused)
rm upper/reused
for i in {1..100}; do echo second >"upper/new-$i"; done
mv "$(find upper -inum "$inode")" upper/reused
# Another file system takes the device number that the overlay had.
mount -t tmpfs placeholder "$(mktemp -d)"
start

same "$(reread 3)" $'lower\nremote'
is_stale 5
rm merged/doomed
is_stale 4

exec 3<&- 4<&- 5<&-
umount /mnt
stop
