# Prints what the guest may do with the exports of $server.
as_user() { setpriv --reuid=1000 --regid=1000 --clear-groups bash -c "$(declare -f try); $1"; }

# Says whose a new file in each directory would be, or why there can be none.
try() {
  local dir
  for dir; do
    { { : >"$dir/new$UID"; } 2>&1 && stat -c "%u:%g" "$dir/new$UID" && rm "$dir/new$UID"; } |
      while read -r line; do echo "$UID makes in $dir: ${line##*: }"; done || true
  done
}

# Runs a command in a mount, or says that there is none.
within() {
  echo "== $1 $2"
  if error=$(mount -t nfs -o "retry=0,$1" "$server:$2" /mnt 2>&1); then
    (cd /mnt && eval "${3:-}")
    umount --lazy /mnt
  else
    echo "refused: $(grep -oiE 'access denied|not permitted|no such file' <<<"$error" || echo "$error")"
  fi
}

# Only the paths: mountd rewrites the clients.
listed() {
  showmount --no-headers -e "$server" | sed -E 's/ +[^ ]+$//' | sort
}

v4() {
  # shellcheck disable=SC2016
  within vers=4.2 / '
    echo * srv/* srv/deep/* srv/rw/hidden/*
    cd srv
    cat ro/name rw/mounted/name cross/*/name
    try .. ro rw root all "a b" other deep/er/extra rw/{mounted,plain} cross/{implied,own}
    as_user "try rw all; cat rw/acl-grants rw/acl-denies rw/last-group 2>&1; echo secret >rw/acl-grants"
    ln rw/name root/link 2>&1 || true'
}

v3() {
  local v3=vers=3,nolock
  within $v3 /srv/rw 'echo hidden/* mounted/*; try . plain; as_user "try .; cat acl-* last-group 2>&1 || true"'
  within $v3 /srv/cross 'cat */name; try implied own'
  within $v3 /srv/rw/plain 'try .'
  within $v3 /srv/rw/mounted 'try .'
  within $v3 '/srv/a b' 'try .'
  within $v3,noresvport /srv/all 'try .'
  within $v3,noresvport /srv/ro
  within $v3 /srv/other
  within $v3 /srv/rw/hidden
  within $v3 /srv
}
