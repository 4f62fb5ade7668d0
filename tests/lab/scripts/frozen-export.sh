# The guest's part of isolation.rs. Each type of mount reaches both exports through one connection.
mount_types=(
  3,nolock,proto=tcp
  4.2,proto=tcp
  3,nolock,proto=rdma,port=20049,mountproto=tcp
  4.2,proto=rdma,port=20049
)
work=/run/frozen-export

# mount_all WSIZE KIB: mounts both exports with each type. Each type gets a writer, which opens a
# file in the export that will be frozen, and waits for the file `go` before it writes KIB to it.
mount_all() {
  rm -rf $work
  for n in "${!mount_types[@]}"; do
    local options="retry=0,vers=${mount_types[n]}"
    mount --mkdir -t nfs -o "$options,wsize=$1" "$server:/srv/frozen" "$work/frozen$n"
    mount --mkdir -t nfs -o "$options" "$server:/srv/healthy" "$work/healthy$n"
  done
  head -c "$2K" /dev/urandom >$work/data
  head -c 256K /dev/urandom >$work/small
  in_background written 'exec >frozen$n/$n; touch opened$n; until [[ -e go ]]; do sleep 0.5; done
    dd if=data bs=1M conv=fsync status=none'
  await all_have opened
}

# in_background MARK COMMAND: runs COMMAND once for each mount type, whose number is $n. Each run
# that succeeds leaves a file MARK$n.
in_background() {
  for n in "${!mount_types[@]}"; do
    n=$n setsid bash -ec "cd $work; $2; touch $1$n" >>$work/log 2>&1 &
  done
}

# count MARK: prints how many types have left that mark. It must not look at the mounts, which may
# hang.
count() { { compgen -G "$work/$1?" || true; } | wc -l; }
all_have() { (($(count "$1") == ${#mount_types[@]})); }

# Succeeds once three and a half of the four files are under writeback. Each connection then has
# more than the 64 writes that it can have in flight.
are_connections_full() {
  local writeback_kib file_kib
  writeback_kib=$(awk '/^Writeback:/ {print $2}' /proc/meminfo)
  file_kib=$(($(stat -c %s $work/data) / 1024))
  ((writeback_kib >= file_kib * 7 / 2))
}

# write_and_use_healthy SECONDS: starts the writers, and gives each type that long to write, lock
# and read in the healthy export. It never fails, so that the test always goes on to the thaw.
write_and_use_healthy() {
  touch $work/go
  await are_connections_full || echo "the writes have not begun"
  in_background used 'dd if=small of=healthy$n/$n conv=fsync bs=1M status=none
    flock healthy$n/$n dd if=healthy$n/$n iflag=direct bs=1M status=none | cmp - small'
  local deadline=$((SECONDS + $1))
  until all_have used || ((SECONDS >= deadline)); do sleep 0.2; done
  echo "while frozen: $(count used) used, $(count written) written"
}

# Waits for the background work after the thaw, unmounts, and prints the checksum of the source.
finish() {
  await all_have written && await all_have used || { cat $work/log; false; }
  umount $work/{frozen,healthy}?
  md5sum <$work/data
}
