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

# Waits up to a minute for a command to succeed.
await() {
  local deadline=$((SECONDS + 60))
  while ((SECONDS < deadline)); do "$@" && return; sleep 0.1; done
  return 1
}

same() {
  [[ $1 == "$2" ]] || { echo "'$1' is not '$2'" >&2; return 1; }
}

# Printed commands are pasted as they are, and the guest has no sudo.
sudo() { "$@"; }
