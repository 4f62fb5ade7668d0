# Serves a directory with private FUSE mounts below it. Needs namespaces of its own, and $flitfs.
ip link set lo up
mkdir -p top/early top/late secrets
echo secret >secrets/file
echo plain >top/file
cc -o mirror "$PROJECT/crates/server/tests/fixtures/mirror.c" -lfuse3
MIRRORED=secrets ./mirror top/early

serve() {
  "$flitfs" serve top --transport tcp --state-dir state --ready-file ready "$@" &>log &
  server=$!
  await test -e ready
}
client() { "$flitfs" "$1" --transport tcp --nfs-version "$version" "nfs://127.0.0.1/$2"; }

serve
grep 'top/early" is left out.*--crossmnt' log
MIRRORED=secrets ./mirror top/late
for version in 3 4.2; do
  # As with a local `ls -l`, the rest is listed, and the mounts are named as refused.
  same "$(client ls '' 2>errors || true)" file
  same "$(grep -c 'permission denied' errors)" 2
  for mount in early late; do
    same "$(client cat $mount/file || echo refused)" refused
  done
done
same "$(grep -c '"late" is a FUSE mount that is private' log)" 1
kill $server
wait $server

serve --crossmnt
for version in 3 4.2; do
  same "$(client cat early/file)" secret
done
same "$(grep -c private log || true)" 0
