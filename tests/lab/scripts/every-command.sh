# Defines every_command, which runs each client command on $url in NFS version $version, and the
# matching command of coreutils on the directory `local`. The caller defines on_server, which runs
# a script in the exported directory.

is_listening() { [[ $(ss -Hltn "sport = $1") ]]; }

flitfs() { "$FLITFS" "$@" ${version:+--nfs-version "$version"}; }

DESCRIBE='find . -mindepth 1 -printf "%p %y %l\n" | LC_ALL=C sort; find . -type f -exec md5sum {} + | LC_ALL=C sort'

server_matches_local() { diff <(cd local; eval "$DESCRIBE") <(on_server "$DESCRIBE") >difference; }

check() { ${settle:-} server_matches_local || { cat difference >&2; false; }; }

file_times() { (cd "$1"; find . -type "${types_with_times:-f,l}" -printf '%p %T@\n' | sort); }

fails_with() {
  local message=$1
  shift
  if flitfs "$@" 2>error; then echo "$* succeeded" >&2; return 1; fi
  grep -q "$message" error || { cat error >&2; false; }
}

# Not every server has RDMA, so only the part of the report about TCP must be free of failures.
probe_finds_tcp_sound() {
  { flitfs probe "$url/" --transport iwarp || true; } | sed -n '/^The server, over TCP/,/^$/p' >report
  if grep -q FAILED report || ! grep -q 'ok  *export' report; then cat report >&2; return 1; fi
}

every_command() {
  rm -rf local tree back
  mkdir -p local tree/{empty,many,'a b/deep'}
  (cd tree/many; seq 300 | xargs touch)
  echo short >'tree/a b/deep/short'
  ln -s deep/short 'tree/a b/link'
  touch -h -d 2005-01-01 'tree/a b/link'
  ln -s nowhere tree/dangling
  # A sync renames its partial file after each 8 MiB.
  head -c 17M /dev/urandom >tree/long

  flitfs mkdir "$url/dir"; mkdir local/dir
  flitfs mkdir -p "$url/dir/a/b"; mkdir -p local/dir/a/b
  flitfs sync tree "$url/synced"; cp -r tree local/synced
  flitfs cp -r 'tree/a b' "$url/dir"; cp -r 'tree/a b' local/dir
  flitfs cp -r "$url/dir" "$url/twin"; cp -r local/dir local/twin
  flitfs mv "$url/twin/a b" "$url/moved"; mv 'local/twin/a b' local/moved
  echo changed >'tree/a b/deep/short'
  flitfs sync tree "$url/synced"; cp -r tree/. local/synced
  flitfs cp tree/many/1 "$url/moved/deep/short"; cp tree/many/1 local/moved/deep/short
  check

  same "$(flitfs ls "$url/synced/many")" "$(ls -A local/synced/many)"
  same "$(flitfs ls -l "$url/synced" | grep -c '^-.* 17825792 .* long$')" 1
  same "$(flitfs stat "$url/synced/long" | awk '$1 == "size:" { print $2 }')" 17825792
  same "$(flitfs cat "$url/synced/a b/link")" changed
  flitfs df "$url/" | grep '^bytes' >/dev/null
  flitfs sync "$url/synced" back
  diff -r --no-dereference tree back
  same "$(file_times back)" "$(file_times tree)"

  fails_with 'file exists' mkdir "$url/dir"
  fails_with 'no such file' cat "$url/missing"
  fails_with 'is a directory' rm "$url/dir"
  flitfs bench "$url/dir" --workload write-4k --size 1M --seconds 0.2 | grep ops_per_s >/dev/null
  [[ $version != 3 ]] || probe_finds_tcp_sound

  flitfs rm "$url/synced/long"; rm local/synced/long
  flitfs rm -r "$url/synced/many"; rm -r local/synced/many
  check
  for name in dir twin moved synced; do flitfs rm -r "$url/$name"; rm -r "local/$name"; done
  check
}
