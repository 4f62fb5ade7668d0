# within OPTIONS PATH COMMAND: prints what a command says in a fresh mount of $server, on one line.
within() {
  mount -t nfs -o "retry=0,$1" "$server:$2" /mnt 2>/dev/null || { echo "$1 $2: no mount"; return; }
  local said status=0
  said=$(timeout -s KILL 60 bash -c "cd /mnt && { $3; }" 2>&1) || status=$?
  echo "$1 $2: ${said//$'\n'/ } (exit $status)"
  umount /mnt 2>/dev/null || umount --lazy --force /mnt
}
