# Runs in the guest, beside nfsd's rpcbind and then in namespaces with one of its own.
cd "$(mktemp -d)"
mkdir data
echo "$PWD/data 127.0.0.1" >exports
before=$(rpcinfo -p)
serve='flitfs serve --exports exports --state-dir state --transport tcp --ready-file ready'
if $serve --port 0 --rpcbind 2>log; then false; fi
grep -q "another server's program" log
same "$(rpcinfo -p)" "$before"

export serve
export -f await same
# shellcheck disable=SC2016
unshare --net --mount --pid --fork --kill-child bash -euc '
  trap "cat log" ERR
  ip link set lo up
  mount -t tmpfs run /run
  rpcbind -f &
  rpcbind=$!
  await test -S /run/rpcbind.sock
  for signal in TERM KILL; do
    $serve 2>log &
    await test -e ready
    grep -q "rpcbind:  registered" log
    same "$(showmount --no-headers -e 127.0.0.1)" "$PWD/data 127.0.0.1"
    mount -t nfs -o vers=3,nolock,retry=0 "127.0.0.1:$PWD/data" /mnt
    umount /mnt
    kill -$signal $!
    wait $! || true
    [[ $signal == KILL || $(rpcinfo -p) != *nfs* ]]
  done
  rm ready
  $serve --rpcbind 2>log &
  await test -e ready

  # A mount with locks starts lockd, which takes the place of the lock service until the unmount.
  has_locks() { flitfs status --state-dir state --json | grep -q "lock_service.: .$1"; }
  is_registered() { rpcinfo -p | grep -Eq "100021 +4 +tcp +2049"; }
  has_locks served
  is_registered
  mount -t nfs -o vers=3,retry=0 "127.0.0.1:$PWD/data" /mnt
  await has_locks taken
  grep -q "NFSv3 clients cannot lock files" log
  umount /mnt
  await has_locks served
  is_registered

  kill -KILL $rpcbind
  await has_locks no-rpcbind
  grep -q "rpcbind has stopped answering" log
  rpcbind -f &
  await has_locks served
  is_registered'
