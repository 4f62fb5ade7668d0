# Comes before every script, on the host and in the guest.
set -Eeuo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
export LC_ALL=C
((EUID == 0)) || [[ -O $HOME ]] || export HOME=/home/user
umask 022

# Waits while the test does something on the host.
pause() {
  touch /share/paused
  while [[ -e /share/paused ]]; do sleep 0.1; done
}

# A pause that keeps calling the server. Nothing tells Linux that a software RoCE server was killed,
# so if its last packets were acknowledged, it would wait a minute before it sent the next.
pause_calling() (
  calls=()
  touch /share/paused
  while [[ -e /share/paused ]]; do
    stat --file-system . >/dev/null & # This call, too, may be one that the server took with it.
    calls+=($!)
    sleep 1
  done
  for call in "${calls[@]}"; do wait "$call"; done
)

# Waits up to a minute for a command to succeed.
await() {
  local deadline=$((SECONDS + 60))
  while ((SECONDS < deadline)); do "$@" && return; sleep 0.1; done
  return 1
}

# Waits until a file is half a megabyte longer than it is now. Linux may first back off from
# connecting, for half a minute at a time.
await_growth() {
  await test -e "$1"
  local file=$1 goal=$(($(stat -c %s "$1") + 500000))
  has_grown() { (($(stat -c %s "$file") > goal)); }
  await has_grown || await has_grown || await has_grown
}

same() {
  [[ $1 == "$2" ]] || { echo "'$1' is not '$2'" >&2; return 1; }
}

# Printed commands are pasted as they are, and the guest has no sudo.
sudo() { "$@"; }
