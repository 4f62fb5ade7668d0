# The guest's part of isolation.rs. Linux gives the two exports of each mount type one connection.
types=(3,nolock,proto=tcp 4.2,proto=tcp 3,nolock,proto=rdma,port=20049,mountproto=tcp 4.2,proto=rdma,port=20049)

# mount_all WSIZE KIB: mounts the exports, and has writers ready to put a file of that size in the frozen one.
mount_all() {
  rm -rf /run/scene
  for n in "${!types[@]}"; do
    mount --mkdir -t nfs -o "retry=0,wsize=$1,vers=${types[n]}" "$server:/srv/frozen" "/run/scene/frozen$n"
    mount --mkdir -t nfs -o "retry=0,vers=${types[n]}" "$server:/srv/healthy" "/run/scene/healthy$n"
  done
  head -c "$2K" /dev/urandom >/run/scene/data
  head -c 256K /dev/urandom >/run/scene/small
  in_background written 'exec >frozen$n/$n; touch opened$n; until [[ -e go ]]; do sleep 0.5; done
    dd if=data bs=1M conv=fsync status=none'
  await all opened
}

# in_background NAME COMMAND: runs it for each type $n, and leaves a file NAME$n if it succeeds.
in_background() {
  for n in "${!types[@]}"; do
    n=$n setsid bash -ec "cd /run/scene; $2; touch $1$n" >>/run/scene/log 2>&1 &
  done
}

# count NAME: for how many types that has succeeded. It must not look at the mounts, which may hang.
count() { { compgen -G "/run/scene/$1?" || true; } | wc -l; }
all() { (($(count "$1") == ${#types[@]})); }

# Nothing here fails, so that the thaw always comes. $1 is how many seconds the healthy export gets.
write_and_use_healthy() {
  touch /run/scene/go
  # By then each connection has more than the 64 writes that it can have in flight.
  is_sent() { (($(awk '/^Writeback:/ {print $2}' /proc/meminfo) >= $(stat -c %s /run/scene/data) * 7 / 2048)); }
  await is_sent || echo "the writes have not begun"
  in_background used 'dd if=small of=healthy$n/$n conv=fsync bs=1M status=none
    flock healthy$n/$n dd if=healthy$n/$n iflag=direct bs=1M status=none | cmp - small'
  local deadline=$((SECONDS + $1))
  until all used || ((SECONDS >= deadline)); do sleep 0.2; done
  echo "while frozen: $(count used) used, $(count written) written"
}

finish() {
  await all written && await all used || { cat /run/scene/log; false; }
  umount /run/scene/{frozen,healthy}?
  md5sum </run/scene/data
}
