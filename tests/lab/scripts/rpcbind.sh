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
  await test -e ready'
