mkdir -p export/directory
head -c 3000001 /dev/urandom >original
cp original export/directory/down
flitfs serve export --rw --ready-file ready &
await test -e ready

# Without ports in the URL, libnfs would ask rpcbind.
url() { echo "nfs://127.0.0.1/$1?nfsport=2049&mountport=2049&version=$version"; }
for version in 3 4; do
  same "$(nfs-ls "$(url '')" | awk '{print $NF}')" directory
  same "$(nfs-ls "$(url directory)" | awk '{print $(NF - 1), $NF}')" '3000001 down'
  nfs-cp "$(url directory/down)" down
  cmp original down
  # Before 5.0, libnfs cannot encode an NFSv4 call of more than 4 KiB.
  if [ $version = 4 ]; then truncate -s 3001 down; fi
  nfs-cp down "$(url directory/up)"
  cmp down export/directory/up
  rm down export/directory/up
done
