# Defines mount_workload, which mounts $url in NFS version $version with any further options, and
# runs programs there. $lacks may name cases of operations.py that the server cannot pass. The
# caller defines on_server, which runs a script in the exported directory.

mount_workload() {
  local options=(--nfs-version "$version" "$@") scripts=$PROJECT/tests/mount/scripts
  local operations="/usr/bin/python3 -I $scripts/operations.py" left_out=${lacks:-}
  [[ $version == 3 ]] && left_out+=" v4_"
  [[ $version == 4.2 ]] || left_out+=" v42_"
  export -f same
  mounted() {
    timeout -s KILL 250 "$FLITFS" mount "${options[@]}" "$url" mnt -- bash -euc "cd mnt; $1"
  }
  rm -rf local
  mkdir -p local mnt

  $operations local $left_out >expected
  mounted "mkdir operations; $operations operations $left_out" >seen
  diff expected seen

  head -c 20M /dev/urandom >long
  mounted "cp ../long .; $LAB_DIR/tools/bin/fsx -N 300 -S 1 -P .. fsx; . $scripts/build.sh"
  mounted 'cmp long ../long; same "$(build/main)" 310'
  same "$(on_server 'md5sum <long')" "$(md5sum <long)"
  mounted 'rm -r ./*'
  same "$(on_server 'ls -A')" ""
}
