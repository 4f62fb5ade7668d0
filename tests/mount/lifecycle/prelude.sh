# What every script of lifecycle.rs starts with. The server exports `data`, and `mnt` is empty.
set -eu
mkdir data mnt
echo hello >data/file

# Waits until a command succeeds.
await() { until "$@"; do sleep 0.02; done; }
same() { [[ $1 == "$2" ]]; }
is_mounted() { grep -qF " $PWD/mnt " /proc/self/mountinfo; }
is_free() { ! is_mounted; }
has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }
signal_until_ended() { until has_ended $1; do kill $1 || true; sleep 0.1; done; }
# Sends two signals that arrive together. They differ, or the kernel would merge them.
signal_twice() { kill -STOP $1; kill -HUP $1; kill -TERM $1; kill -CONT $1; }
# The newest process that has this script's URL on its command line.
daemon() { pgrep -nf "^[^ ]*flitfs .*$URL"; }
# Usage: exits STATUS COMMAND...
exits() { local status=0; "${@:2}" || status=$?; same $status "$1"; }
# Usage: fails_with PATTERN COMMAND...
fails_with() { ! "${@:2}" 2>error && grep -- "$1" error || { cat error; false; }; }
# Makes the server refuse to append to data/full.
fill_up() { truncate -s 64M data/full; prlimit --pid $SERVER --fsize=$((64 << 20)); }

flitfs serve data --rw --no-root-squash ${ALLOW-} --transport tcp --port 0 --ready-file ready >/dev/null &
SERVER=$!
await test -s ready
URL=nfs://127.0.0.1:$(grep -oP '"tcp_port":\K\d+' ready)/
MOUNT="flitfs mount --transport tcp $URL"
clean_up() {
  set +ex
  kill -KILL $(jobs -p) $(daemon)
  fusermount3 -quz "$HOME/mnt"
}
trap clean_up EXIT
set -x
